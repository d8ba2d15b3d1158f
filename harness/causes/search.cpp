#include "harness/causes/search.hpp"

#include <numeric>

#include "base/error.hpp"
#include "base/progress.hpp"
#include "harness/causes/ranking.hpp"

namespace lockstep {
namespace {

constexpr double work_per_change = 5000;  // of making it, as budget.hpp counts
constexpr size_t most_proofs = 12;        // tried in each stage of a search

// Shares of the budget that is left.
constexpr double share_of_a_stage = 0.6;
constexpr double share_of_a_recall = 0.25;
constexpr double most_share_of_a_change = 1.0 / 30;  // far back in a long span, few could be tried

// A changed op may be one that cannot run, such as a lookup past its table.
template <typename Work>
auto unless_it_fails(const Work& work) -> decltype(work()) {
  try {
    return work();
  } catch (const Error&) {
    throw_if_interrupted();
    return decltype(work())();
  }
}

double evaluations_of(const Hypothesis& hypothesis, bool on_worst) {
  constexpr size_t steps_of_a_fit = 8;
  if (!hypothesis.is_fitted()) return 1;
  return static_cast<double>(steps_of_a_fit + (on_worst ? hypothesis.starts.size() : 0));
}

std::set<std::string_view> jobs_of(const Hypothesis& hypothesis, const reference::Graph& graph) {
  std::set<std::string_view> jobs;
  for (const auto& [node, change] : hypothesis.ops) jobs.insert(job_of(graph[node]));
  return jobs;
}

}  // namespace

Hypotheses Search::generate(const Generator& generator, const Add& add, Budget& budget) {
  const double costliest = most_share_of_a_change * budget_.left();
  const TestRows& tested = tester_.around();
  Hypotheses singles;
  for (const size_t node : tested.suspects()) {
    const Hypothesis any{.fault = nullptr, .what = {}, .ops = {{node, {}}}};
    if (node != tested.suspects().back() && tester_.worst().work_under(&any, false) > costliest)
      continue;
    Suspect suspect = tester_.suspect(node);
    // A generator works on one core, while the budget reckons with two.
    suspect.charge = [&](double work) { return budget.spend_if_left(2 * work); };
    suspect.misfit_under = [&](const Hypothesis& hypothesis) {
      ++tried_;
      if (!suspect.charge(work_per_change + tester_.worst().work_under(&hypothesis, false)))
        return HUGE_VAL;
      return unless_it_fails([&] { return std::optional(tester_.misfit_on_worst(hypothesis)); })
          .value_or(HUGE_VAL);
    };
    unless_it_fails([&] { add(suspect); });
    budget.spend(work_per_change * static_cast<double>(suspect.found.size()));
    for (Hypothesis& one : suspect.found)
      singles.emplace_back(std::move(one)).generator = &generator;
  }
  Hypotheses all = with_joint_ones(singles, tester_.plan().graph);
  add_those_in_one_phase(all);
  return all;
}

// If only decode steps are wrong, say, the keys that they read from the prefill are right.
void Search::add_those_in_one_phase(Hypotheses& hypotheses) const {
  const auto phase = std::ranges::find_if(tester_.scope(), &Restriction::is_a_phase);
  if (phase == tester_.scope().end()) return;
  const reference::Graph& graph = tester_.plan().graph;
  const std::vector<size_t>& suspects = tester_.around().suspects();
  std::set<size_t> remembered;  // nodes on whose values later rows depend
  for (const size_t node : std::vector(suspects.rbegin(), suspects.rend())) {
    for (size_t i = 0; i < graph[node].inputs.size(); ++i) {
      if (remembered.contains(node) || reference::reads_other_rows(graph[node].op, i))
        remembered.insert(graph[node].inputs[i]);
    }
  }
  const auto is_of_another_stream = [&](const auto& op) {
    return graph[op.first].stream != graph[suspects.back()].stream;
  };
  for (size_t i = 0, count = hypotheses.size(); i < count; ++i) {
    if (hypotheses[i].is_null || !remembered.contains(hypotheses[i].ops.rbegin()->first) ||
        std::ranges::any_of(hypotheses[i].ops, is_of_another_stream))
      continue;
    hypotheses.push_back(Hypothesis(hypotheses[i]));
    hypotheses.back().only_in_rows = phase->cells.rows;
  }
}

void Search::generate_the_cheap_ones() {
  if (std::exchange(has_generated_, true)) return;
  for (const Generator& generator : all_generators) {
    if (generator.is_costly) continue;
    for (Hypothesis& one : generate(generator, generator.add, budget_)) {
      // What may turn a pass into a failure is given no freedom to fit.
      if (tester_.is_pooled() && one.fault->is_general() && one.is_fitted()) continue;
      (one.is_null               ? nulls_
       : one.fault->is_general() ? general_
                                 : listed_)
          .push_back(std::move(one));
    }
  }
}

// The promising ones, the best first. Those that the budget has no room for are the costliest.
Hypotheses Search::screened(Hypotheses hypotheses, bool on_worst, Budget& budget) const {
  const TestRows& tested = on_worst ? tester_.worst() : tester_.screening();
  std::multimap<double, size_t> by_turn;
  std::vector<double> works;
  for (const Hypothesis& one : hypotheses) {
    works.push_back(evaluations_of(one, on_worst) * tested.work_under(&one, false));
    const double turn =
        on_worst ? works.back() / one.odds / static_cast<double>(one.ops.size()) : 0;
    by_turn.emplace(turn, works.size() - 1);
  }
  std::vector<size_t> tried;
  for (const auto& [turn, index] : by_turn) {
    if (budget.spend_if_left(works[index])) tried.push_back(index);
  }
  std::vector<std::optional<double>> misfits(hypotheses.size());
  tester_.plan().options.compute.for_each({0, tried.size()}, [&](size_t i) {
    throw_if_interrupted();
    Hypothesis& one = hypotheses[tried[i]];
    misfits[tried[i]] = unless_it_fails(
        [&] { return on_worst ? tester_.try_on_worst(one) : tester_.try_on_screening(one); });
  });
  std::multimap<double, size_t> by_misfit;
  for (size_t i = 0; i < misfits.size(); ++i) {
    if (const std::optional<double>& misfit = misfits[i]) by_misfit.emplace(std::round(*misfit), i);
  }
  Hypotheses promising;
  for (const auto& [misfit, index] : by_misfit) promising.push_back(std::move(hypotheses[index]));
  return promising;
}

void Search::test(Hypotheses hypotheses) {
  tried_ += hypotheses.size();
  Budget for_worst = budget_.share(share_of_a_stage);
  hypotheses = screened(std::move(hypotheses), true, for_worst);
  Budget for_screening = budget_.share(share_of_a_stage);
  hypotheses = screened(std::move(hypotheses), false, for_screening);
  // Many forms of one fault must not crowd out another.
  std::map<const Fault*, size_t> forms;
  for (size_t i = 0, count = 0; i < hypotheses.size() && (count == 0 || budget_.left() > 0); ++i) {
    if (forms[hypotheses[i].fault]++ > 0 && count >= most_proofs) continue;
    ++count;
    if (auto proof = unless_it_fails([&] { return tester_.prove(hypotheses[i], tried_, budget_); }))
      proofs_.push_back(std::move(*proof));
  }
}

void Search::try_listed() {
  generate_the_cheap_ones();
  test(std::move(listed_));
}

void Search::try_general() {
  generate_the_cheap_ones();
  test(std::move(general_));
}

void Search::try_costly() {
  if (tester_.is_pooled()) return;
  for (const Generator& generator : all_generators) {
    Budget for_generating = budget_.share(share_of_a_stage);
    if (generator.is_costly) test(generate(generator, generator.add, for_generating));
  }
}

bool Search::has_a_null_rival(const Proof& proof) {
  if (proof.is_sharp || proof.hypothesis.only_adds_noise) return false;
  generate_the_cheap_ones();
  Hypotheses nulls = nulls_;
  const reference::Node& last = tester_.plan().graph[proof.hypothesis.ops.rbegin()->first];
  if (tester_.around().suspects().size() > 1 && !excuses_a_factor(proof, last)) {
    std::vector<size_t> nodes;
    nodes.reserve(proof.hypothesis.ops.size());
    for (const auto& [node, change] : proof.hypothesis.ops) nodes.push_back(node);
    Hypothesis factor = generators::factor_on(tester_.plan().graph, nodes);
    if (tester_.try_on_worst(factor) && tester_.try_on_screening(factor)) nulls.push_back(factor);
  }
  return std::ranges::any_of(nulls, [&](const Hypothesis& null) {
    return rivals(tester_.misfit_of(null, {}, budget_), proof.misfit());
  });
}

std::optional<Proof> Search::recall(const Hypothesis& known, bool is_of_another_site) {
  const auto add_alike = [&](Suspect& suspect) {
    known.add_again ? known.add_again(suspect) : known.generator->add(suspect);
    std::erase_if(suspect.found, [&](const Hypothesis& one) { return one.fault != known.fault; });
  };
  Budget for_generating = budget_.share(share_of_a_recall);
  Hypotheses alike = generate(*known.generator, add_alike, for_generating);
  const reference::Graph& graph = tester_.plan().graph;
  const auto same = std::ranges::find_if(alike, [&](const Hypothesis& one) {
    return known.key && one.key == known.key && one.only_in_rows == known.only_in_rows &&
           (jobs_of(one, graph) == jobs_of(known, graph) ||
            (is_of_another_site && one.ops.size() == 1 && known.ops.size() == 1));
  });
  if (same != alike.end()) {
    Hypothesis fixed = *same;
    fixed.value = known.value;
    fixed.starts.clear();
    auto proof = unless_it_fails([&]() -> std::optional<Proof> {
      if (!tester_.try_on_worst(fixed)) return {};
      if (auto sharp = tester_.prove_around(fixed); sharp || is_of_another_site) return sharp;
      return tester_.prove(fixed, 1, budget_);
    });
    if (proof) return proof;
  }
  // Such as another layer's weights, which differ from layer to layer.
  if (is_of_another_site || known.add_again) return {};
  std::erase_if(
      alike, [&](const Hypothesis& one) { return jobs_of(one, graph) != jobs_of(known, graph); });
  Budget for_worst = budget_.share(share_of_a_recall);
  alike = screened(std::move(alike), true, for_worst);
  if (alike.empty() || alike.front().is_fitted()) return {};
  return unless_it_fails([&] { return tester_.prove_around(alike.front()); });
}

}  // namespace lockstep
