#include "harness/language/token_causes.hpp"

#include <fmt/format.h>

#include "harness/causes/faults.hpp"
#include "harness/language/pairing.hpp"
#include "harness/language/sampling.hpp"

namespace lockstep {
namespace {

// The ids that a sequence was fed, up to its first rewind after `position`.
std::vector<Token> ids_of(const Timeline& timeline, const reports::Finding& finding) {
  std::vector<Token> ids;
  for (const RowInfo& row : timeline.rows()) {
    if (row.sequence != finding.sequence) continue;
    if (row.position < std::ssize(ids) && std::ssize(ids) > finding.position) break;
    ids.resize(std::min(ids.size(), static_cast<size_t>(row.position)));
    ids.push_back(row.token);
  }
  return ids;
}

// Whether they agree from these places on, as far as both go.
bool agree(std::span<const Token> a, size_t in_a, std::span<const Token> b, size_t in_b) {
  const auto [end_of_a, end_of_b] = std::ranges::mismatch(a.subspan(in_a), b.subspan(in_b));
  return end_of_a == a.end() || end_of_b == b.end();
}

// `row` is the one whose logits the id should have come from.
void explain_sample(reports::Finding& finding, const Trace& trace, size_t row, size_t vocab) {
  const Site site{sites::logits};
  const RowRange step = trace.timeline.step_of(row);
  for (const RowRange rows :
       trace.rows_of(site).intersect(RowSet(step)).parts(trace.sites.at(site).shape.cols())) {
    const Matrix logits = trace.read(site, rows);
    for (size_t other = rows.begin; other < rows.end; ++other) {
      const auto own = logits[other].first(std::min(vocab, logits.cols));
      if (std::ranges::max_element(own) - own.begin() != finding.token) continue;
      finding.cause = fault_named("sampled-wrong-row")
                          .as_cause(fmt::format("the id is on top in row {} of the step's {}",
                                                other - step.begin, step.size()));
      return;
    }
  }
}

}  // namespace

void explain_tokens(reports::Finding& finding, const Timeline& expected, const Timeline& actual,
                    std::optional<Token> bos) {
  const std::vector<Token> meant = ids_of(expected, finding);
  const std::vector<Token> fed = ids_of(actual, finding);
  const auto at = static_cast<size_t>(finding.position);
  if (at >= std::min(meant.size(), fed.size())) return;
  const bool may_start_with_bos = bos.value_or(meant[0]) == meant[0];
  const bool repeats = at > 0 && fed[at] == fed[at - 1];
  const bool lags = repeats && agree(fed, at, meant, at - 1);

  if (at == 0 && meant.size() > 1 && may_start_with_bos && agree(fed, 0, meant, 1)) {
    finding.cause =
        fault_named("bos-missing").as_cause("the ids are the expected ones without the first");
    finding.candidates = {"bos-missing"};
  } else if (at == 1 && lags && may_start_with_bos) {
    finding.cause =
        fault_named("bos-doubled").as_cause("the ids are the expected ones with the first twice");
    finding.candidates = {"bos-doubled", "token-repeated"};
  } else if (lags ||
             (repeats && (agree(fed, at + 1, meant, at + 1) || agree(fed, at, fed, at - 1)))) {
    finding.cause = fault_named("token-repeated")
                        .as_cause("the id is the one before it", static_cast<double>(at));
  }
  // Without a tokenizer that adds one, the first id may be no BOS at all.
  if (bos) finding.candidates.clear();
  if (!finding.candidates.empty()) finding.cause.reset();
}

std::optional<reports::Finding> wrong_position(const Timeline& timeline) {
  std::optional<reports::Finding> finding = find_position_fault(timeline);
  if (!finding) return finding;
  finding->cause = fault_named("positions-gap")
                       .as_cause(fmt::format("position {} comes where {} is due", finding->actual,
                                             finding->expected),
                                 finding->expected);
  return finding;
}

std::optional<reports::Finding> wrong_choice(reports::Verdict& verdict, Ledger& ledger,
                                             const Trace& trace, size_t vocab) {
  using Kind = WrongSample::Kind;
  std::optional<WrongSample> sample = find_wrong_sample(trace, vocab, ledger);
  if (!sample) return std::nullopt;
  reports::Finding& finding = sample->finding;
  if (sample->kind != Kind::NotFed) {
    verdict.notes.push_back(
        fmt::format("step {} sampled id {}, but its own logits put id {} on top", finding.step,
                    finding.token, finding.expected));
  }
  if (sample->kind == Kind::NotOnTop) {
    explain_sample(finding, trace, sample->row, vocab);
  } else {
    finding.cause =
        fault_named(sample->kind == Kind::NotFed ? "token-not-fed" : "sampled-impossible")
            .as_cause(sample->reason);
  }
  return finding;
}

}  // namespace lockstep
