#include "harness/causes/ranking.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "reports/wording.hpp"

namespace lockstep {
namespace {

// The lower the better. A hypothesis that holds everywhere beats one that holds in only some rows
// or heads, and a specific fault beats a general cause. But within so small a part, a specific
// fault may only happen to do what a general one does, so there the general one comes first.
auto standing_of(const Proof& proof) {
  const bool is_general = proof.hypothesis.fault->is_general();
  const bool is_fitted = proof.hypothesis.is_fitted();
  return proof.is_scoped() ? std::tuple(true, is_fitted, is_general == is_fitted)
                           : std::tuple(false, is_general, is_general && is_fitted);
}

size_t digits_of(double value) {
  const std::string text = fmt::format("{:.7g}", value);
  const size_t first = std::min(text.find_first_of("123456789"), text.size());
  return std::min(text.find('e'), text.size()) - first;
}

// Among hypotheses that explain equally well, the one with the least of this is named.
auto complexity_of(const Proof& proof) {
  const Hypothesis& one = proof.hypothesis;
  const bool is_likelier =
      one.odds < 1 && one.fault->traits.is_often_partial && !proof.scope.empty();
  // People type short numbers, and get a model's constant wrong more often than they add a factor.
  const bool is_a_constant = one.fault->is_general() && !std::isnan(one.value);
  return std::tuple(-one.odds * (is_likelier ? 2 : 1), one.fault->traits.generality,
                    proof.scope.size() + (one.only_in_rows.empty() ? 0 : 1),
                    is_a_constant ? digits_of(one.value) : 0, is_a_constant && one.own == 1);
}

bool predict_the_same(const Proof& a, const Proof& b) {
  return (a.is_sharp && b.is_sharp) || std::abs(a.misfit() - b.misfit()) < 1e-3 * a.misfit();
}

std::string forms_in_words(const std::vector<Proof>& proofs) {
  constexpr size_t most = 3;
  const Hypothesis& first = proofs.front().hypothesis;
  std::vector<std::string_view> forms{first.what};
  for (const Proof& proof : proofs) {
    const std::string& what = proof.hypothesis.what;
    if (first.fault->is_general() && std::isnan(first.value) && !first.what.empty() &&
        !first.keys_of && forms.size() < most && !what.empty() &&
        std::ranges::count(forms, what) == 0 && proof.hypothesis.odds == first.odds)
      forms.push_back(what);
  }
  return fmt::format("{}", fmt::join(forms, ", or "));
}

std::string scope_in_words(const Proof& proof, const Tester& tester) {
  std::vector<std::string_view> parts;
  for (const Restriction& one : tester.scope()) {
    if (std::ranges::count(proof.scope, one.words, &Restriction::words) > 0 ||
        (one.is_a_phase && !proof.hypothesis.only_in_rows.empty()))
      parts.push_back(one.words);
  }
  // The pattern tells that part by its axes.
  if (!parts.empty() && tester.plan().graph[tester.around().suspects().back()].type.whole)
    return "only in a part of the result";
  return parts.empty() ? "" : fmt::format("only in {}", fmt::join(parts, " of "));
}

std::string evidence_in_words(const Proof& proof, const Tester& tester) {
  const Evidence& evidence = proof.evidence;
  std::vector<std::string_view> jobs;
  for (const auto& [node, change] : proof.hypothesis.ops) {
    const reference::Node& own = tester.plan().graph[node];
    const std::string_view job = job_of(own);
    if ((own.is_site || own.role) && std::ranges::count(jobs, job) == 0) jobs.push_back(job);
  }
  const std::string where = tester.around().suspects().size() == 1 || jobs.empty()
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

// Of the screened rows and a few before them, which shows where the fault sets in.
std::vector<reports::KeysOfRow> keys_of_rows(const Proof& proof, const Tester& tester) {
  constexpr size_t before = 8;
  const RowRange rows = tester.around().actual().rows;
  const Cells cells = cells_of(proof.scope);
  std::vector<reports::KeysOfRow> keys;
  for (size_t row = rows.begin - std::min(rows.begin, before); row < rows.end; ++row) {
    keys.push_back(proof.hypothesis.keys_of(row));
    if (!cells.has_row(row)) keys.back().read = keys.back().meant;
  }
  return keys;
}

}  // namespace

std::vector<Proof> best_proofs(std::vector<Proof> proofs) {
  if (proofs.empty()) return {};
  std::set<const Fault*> hold_everywhere;
  for (const Proof& proof : proofs) {
    if (!proof.is_scoped() && !proof.hypothesis.only_adds_noise)
      hold_everywhere.insert(proof.hypothesis.fault);
  }
  std::erase_if(proofs, [&](const Proof& proof) {
    return hold_everywhere.contains(proof.hypothesis.gives_way_to);
  });
  std::ranges::stable_sort(proofs, {}, &Proof::misfit);
  const double least = proofs.front().misfit();
  std::erase_if(proofs, [&](const Proof& proof) { return !rivals(proof.misfit(), least); });
  if (proofs.empty()) return {};
  const auto standing = standing_of(std::ranges::min(proofs, {}, standing_of));
  std::erase_if(proofs, [&](const Proof& proof) { return standing_of(proof) != standing; });
  std::ranges::stable_sort(proofs, {}, complexity_of);
  const Proof simplest = proofs.front();
  std::erase_if(proofs, [&](const Proof& proof) {
    const Fault& fault = *proof.hypothesis.fault;
    return fault.is_general() && &fault != simplest.hypothesis.fault &&
           predict_the_same(proof, simplest);
  });
  return proofs;
}

bool excuses_a_factor(const Proof& proof, const reference::Node& node) {
  const Fault& fault = *proof.hypothesis.fault;
  // A table's rows and attention's scores have a scale among their settings.
  const bool has_a_scale = node.site.name == sites::embed || node.site.name == sites::attn_scores ||
                           reference::kind_of(node.op) == reference::OpKind::Table;
  return has_a_scale || fault.traits.may_be_a_factor || (fault.is_general() && proof.is_sharp) ||
         proof.hypothesis.only_adds_noise;
}

bool may_be_a_factor(const Proof& proof, const reference::Node& node) {
  return !excuses_a_factor(proof, node) &&
         rivals(proof.evidence.misfit_of_factor(), proof.evidence.misfit);
}

reports::Cause describe(const std::vector<Proof>& proofs, const Tester& tester) {
  const Proof& proof = proofs.front();
  const Hypothesis& named = proof.hypothesis;
  reports::Cause cause =
      named.fault->as_cause(evidence_in_words(proof, tester), named.value, named.own,
                            {forms_in_words(proofs), scope_in_words(proof, tester)});
  if (!named.advice.empty()) cause.advice = named.advice;
  if (named.keys_of) cause.keys = keys_of_rows(proof, tester);
  return cause;
}

}  // namespace lockstep
