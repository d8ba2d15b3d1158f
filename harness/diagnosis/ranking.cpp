#include "harness/diagnosis/ranking.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "harness/diagnosis/causes.hpp"
#include "reports/wording.hpp"

namespace lockstep {
namespace {

// One change often has several true descriptions: to leave an op out is to give the next one
// another input. An earlier one of these says more.
constexpr auto by_plainness = std::to_array<std::string_view>(
    {"wrong-keys", "op-skipped", "partial-sum", "not-written", "wrong-weight", "wrong-function",
     "permuted", "wrong-input", "quantised", "wrong-constant"});

// The lower the better. Many a listed fault changes just one row or head as a general one does, so
// within a scope the general one is safer.
auto standing_of(const Proof& proof) {
  const Hypothesis& hypothesis = proof.hypothesis;
  const bool is_general = hypothesis.fault().is_general;
  const bool is_scoped = proof.is_scoped();
  const bool is_second = is_scoped ? is_general == hypothesis.is_fitted() : is_general;
  return std::tuple(is_scoped, is_scoped && hypothesis.is_fitted(), is_second,
                    is_general && hypothesis.is_fitted());
}

size_t digits_of(double value) {
  const std::string text = fmt::format("{:.7g}", value);
  const size_t first = std::min(text.find_first_of("123456789"), text.size());
  return std::min(text.find('e'), text.size()) - first;
}

// The lower the plainer.
auto plainness_of(const Proof& proof) {
  const Change& change = proof.hypothesis.change;
  // Zeros in only some places were more likely never written than left out by the code.
  const double odds =
      change.odds *
      (change.odds < 1 && change.fault->name == "not-written" && !proof.scope.empty() ? 2 : 1);
  // People type short numbers, and get a model's constant wrong more often than they add a factor.
  const bool is_a_constant =
      change.fault->name == "wrong-constant" && !std::isnan(change.guess.value);
  return std::tuple(
      -odds, std::ranges::find(by_plainness, change.fault->name) - by_plainness.begin(),
      proof.scope.size() + (proof.hypothesis.only_in_rows.empty() ? 0 : 1),
      is_a_constant ? digits_of(change.guess.value) : 0, is_a_constant && change.own == 1);
}

bool predict_the_same(const Proof& a, const Proof& b) {
  return (a.is_sharp && b.is_sharp) || std::abs(a.misfit() - b.misfit()) < 1e-3 * a.misfit();
}

std::string forms_in_words(const std::vector<Proof>& proofs) {
  constexpr size_t most = 3;
  const Change& first = proofs.front().hypothesis.change;
  std::vector<std::string_view> forms{first.what};
  for (const Proof& proof : proofs) {
    const std::string& what = proof.hypothesis.change.what;
    if (first.fault->is_general && std::isnan(first.guess.value) && !first.keys_of &&
        forms.size() < most && !what.empty() && std::ranges::count(forms, what) == 0 &&
        proof.hypothesis.change.odds == first.odds)
      forms.push_back(what);
  }
  return fmt::format("{}", fmt::join(forms, ", or "));
}

std::string scope_in_words(const Proof& proof, const Inquiry& inquiry) {
  std::vector<std::string_view> parts;
  for (const Restriction& one : inquiry.scope()) {
    if (std::ranges::count(proof.scope, one.words, &Restriction::words) > 0 ||
        (one.is_a_phase && !proof.hypothesis.only_in_rows.empty()))
      parts.push_back(one.words);
  }
  return parts.empty() ? "" : fmt::format("only in {}", fmt::join(parts, " of "));
}

std::string evidence_in_words(const Proof& proof, const Inquiry& inquiry) {
  const Evidence& evidence = proof.evidence;
  std::vector<std::string_view> jobs;
  for (const auto& [node, suppose] : proof.hypothesis.ops) {
    const std::string_view job = job_of(inquiry.plan().graph[node]);
    if (job != unnamed_job && std::ranges::count(jobs, job) == 0) jobs.push_back(job);
  }
  const std::string where = inquiry.scene().suspects().size() == 1 || jobs.empty()
                                ? ""
                                : fmt::format(" at {}", fmt::join(jobs, ", "));
  const std::string before = evidence.foretold > 0
                                 ? fmt::format("{} are not finite", evidence.foretold)
                                 : fmt::format("they reach {:.3g}", evidence.worst_error);
  return fmt::format(
      "with that fault{}, {} in {} agree within {:.2g} times the noise; without it, {}", where,
      reports::counted(evidence.values, "value"), reports::counted(evidence.rows, "row"),
      evidence.worst_remainder, before);
}

// Of the probe's rows and a few before them, which shows where the fault sets in.
std::vector<reports::KeysOfRow> keys_of_rows(const Proof& proof, const Inquiry& inquiry) {
  constexpr size_t before = 8;
  const RowRange probe = inquiry.scene().actual().rows;
  const Cells cells = cells_of(proof.scope);
  std::vector<reports::KeysOfRow> keys;
  for (size_t row = probe.begin - std::min(probe.begin, before); row < probe.end; ++row) {
    keys.push_back(proof.hypothesis.change.keys_of(row));
    if (!cells.has_row(row)) keys.back().read = keys.back().meant;
  }
  return keys;
}

}  // namespace

std::vector<Proof> best_proofs(std::vector<Proof> proofs) {
  if (proofs.empty()) return {};
  const auto rounds_to_a_type = [](const Proof& proof) {
    return proof.hypothesis.fault().name == "precision-lower" && !proof.is_scoped() &&
           !proof.hypothesis.change.guess.only_noisier;
  };
  if (std::ranges::any_of(proofs, rounds_to_a_type))
    std::erase_if(proofs,
                  [](const Proof& proof) { return proof.hypothesis.change.is_a_plain_cast; });
  std::ranges::stable_sort(proofs, {}, &Proof::misfit);
  const double least = proofs.front().misfit();
  std::erase_if(proofs, [&](const Proof& proof) { return !rivals(proof.misfit(), least); });
  if (proofs.empty()) return {};
  const auto standing = standing_of(std::ranges::min(proofs, {}, standing_of));
  std::erase_if(proofs, [&](const Proof& proof) { return standing_of(proof) != standing; });
  std::ranges::stable_sort(proofs, {}, plainness_of);
  const Proof plainest = proofs.front();
  std::erase_if(proofs, [&](const Proof& proof) {
    const Fault& fault = proof.hypothesis.fault();
    return fault.is_general && &fault != &plainest.hypothesis.fault() &&
           predict_the_same(proof, plainest);
  });
  return proofs;
}

bool excuses_a_factor(const Proof& proof, const reference::Node& node) {
  const Fault& fault = proof.hypothesis.fault();
  return node.role == SiteKind::Embed || node.role == SiteKind::AttnScores || fault.is_a_factor ||
         fault.name == "wrong-constant" || (fault.is_general && proof.is_sharp) ||
         proof.hypothesis.change.guess.only_noisier;
}

bool may_be_a_factor(const Proof& proof, const reference::Node& node) {
  return !excuses_a_factor(proof, node) &&
         rivals(proof.evidence.misfit_of_factor(), proof.evidence.misfit);
}

reports::Cause describe(const std::vector<Proof>& proofs, const Inquiry& inquiry) {
  const Proof& proof = proofs.front();
  const Change& change = proof.hypothesis.change;
  reports::Cause cause =
      cause_of(*change.fault, evidence_in_words(proof, inquiry), change.guess, change.own,
               {forms_in_words(proofs), scope_in_words(proof, inquiry)});
  if (change.keys_of) cause.keys = keys_of_rows(proof, inquiry);
  return cause;
}

}  // namespace lockstep
