#include "harness/diagnosis/causes.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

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

}  // namespace

reports::Cause cause_of(const Fault& fault, std::string evidence, const Guess& guess,
                        std::optional<double> own, std::vector<std::string> details) {
  const bool has_value = !std::isnan(guess.value);
  reports::Cause cause{std::string(fault.name),
                       fmt::format("the engine {}", fault.description),
                       std::move(evidence),
                       has_value && fault.advice_for != nullptr ? fault.advice_for(guess)
                                                                : std::string(fault.advice),
                       {}};
  if (const auto& parameter = fault.parameter; parameter && has_value) {
    const auto setting = [&](double value) {
      const bool is_number = parameter->kind != Parameter::Kind::Choice;
      return reports::Setting{parameter->text_of(value), is_number};
    };
    cause.parameter = {std::string(parameter->name), setting(guess.value),
                       own ? std::optional(setting(*own)) : std::nullopt};
    // A general cause must first say what the value is of.
    details.insert(
        details.begin() + (fault.is_general && !details.empty() ? 1 : 0),
        fmt::format("{} {}{}", parameter->name, parameter->text_of(guess.value),
                    own ? fmt::format(", the model says {}", parameter->text_of(*own)) : ""));
  }
  std::erase(details, "");
  if (!details.empty()) cause.summary += fmt::format(" ({})", fmt::join(details, "; "));
  return cause;
}

reports::Cause cause_named(std::string_view fault, std::string evidence) {
  return cause_of(fault_named(fault), std::move(evidence));
}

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
        cause_of(fault_named("bos-missing"), "the ids are the expected ones without the first");
    finding.candidates = {"bos-missing"};
  } else if (at == 1 && lags && may_start_with_bos) {
    finding.cause =
        cause_of(fault_named("bos-doubled"), "the ids are the expected ones with the first twice");
    finding.candidates = {"bos-doubled", "token-repeated"};
  } else if (lags ||
             (repeats && (agree(fed, at + 1, meant, at + 1) || agree(fed, at, fed, at - 1)))) {
    finding.cause = cause_of(fault_named("token-repeated"), "the id is the one before it",
                             {static_cast<double>(at)});
  }
  // Without a tokenizer that adds one, the first id may be no BOS at all.
  if (bos) finding.candidates.clear();
  if (!finding.candidates.empty()) finding.cause.reset();
}

void explain_position(reports::Finding& finding) {
  finding.cause =
      cause_of(fault_named("positions-gap"),
               fmt::format("position {} comes where {} is due", finding.actual, finding.expected),
               {finding.expected});
}

void explain_sample(reports::Finding& finding, const Trace& trace, size_t row, size_t vocab) {
  const Site site{sites::logits};
  const RowRange step = trace.timeline.step_of(row);
  for (const RowRange rows :
       trace.rows_of(site).intersect(RowSet(step)).parts(trace.sites.at(site).shape.cols())) {
    const Matrix logits = trace.read(site, rows);
    for (size_t other = rows.begin; other < rows.end; ++other) {
      const auto own = logits[other].first(std::min(vocab, logits.cols));
      if (std::ranges::max_element(own) - own.begin() != finding.token) continue;
      finding.cause = cause_of(fault_named("sampled-wrong-row"),
                               fmt::format("the id is on top in row {} of the step's {}",
                                           other - step.begin, step.size()));
      return;
    }
  }
}

}  // namespace lockstep
