#include "harness/diagnosis/search.hpp"

#include <numeric>

#include "base/error.hpp"
#include "base/progress.hpp"
#include "harness/diagnosis/ranking.hpp"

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
    return {};
  }
}

double evaluations_of(const Hypothesis& hypothesis, bool on_glance) {
  constexpr size_t steps_of_a_fit = 8;
  if (!hypothesis.is_fitted()) return 1;
  return static_cast<double>(steps_of_a_fit + (on_glance ? hypothesis.change.starts.size() : 0));
}

std::set<std::string_view> jobs_of(const Hypothesis& hypothesis, const reference::Graph& graph) {
  std::set<std::string_view> jobs;
  for (const auto& [node, suppose] : hypothesis.ops) jobs.insert(job_of(graph[node]));
  return jobs;
}

}  // namespace

Hypotheses Search::generate(const Generator& generator, const Add& add, Budget& budget) {
  const double dearest = most_share_of_a_change * budget_.left();
  const Scene& scene = inquiry_.scene();
  Hypotheses singles;
  for (const size_t node : scene.suspects()) {
    const auto single = [&](const Change& change) {
      return Hypothesis{change, {{node, change.suppose}}, &generator};
    };
    const Hypothesis any = single({});
    const bool is_own = node == scene.suspects().back();
    if (!is_own && inquiry_.glance().work_under(&any, false) > dearest) continue;
    const Clue clue = scene.clue(node);
    // A generator works on one core, while the budget reckons with two.
    const auto charge = [&](double work) { return budget.spend_if_left(2 * work); };
    const auto misfit_under = [&](const Change& change) {
      const Hypothesis hypothesis = single(change);
      ++tried_;
      if (!charge(work_per_change + inquiry_.glance().work_under(&hypothesis, false)))
        return HUGE_VAL;
      return unless_it_fails([&] { return std::optional(inquiry_.misfit_on_glance(hypothesis)); })
          .value_or(HUGE_VAL);
    };
    Changes changes;
    unless_it_fails([&] {
      add({clue, [&](size_t other) { return scene.is_at_hand(other); }, inquiry_.first_wrong_row(),
           inquiry_.glanced_row(), misfit_under, charge},
          changes);
      return true;
    });
    budget.spend(work_per_change * static_cast<double>(changes.size()));
    for (const Change& change : changes) singles.push_back(single(change));
  }
  Hypotheses all = with_joint_ones(singles, inquiry_.plan().graph);
  add_those_in_one_phase(all);
  return all;
}

// If only decode steps are wrong, say, the keys that they read from the prefill are right.
void Search::add_those_in_one_phase(Hypotheses& hypotheses) const {
  const auto phase = std::ranges::find_if(inquiry_.scope(), &Restriction::is_a_phase);
  if (phase == inquiry_.scope().end()) return;
  const reference::Graph& graph = inquiry_.plan().graph;
  const std::vector<size_t>& suspects = inquiry_.scene().suspects();
  std::set<size_t> remembered;  // nodes on whose values later rows depend
  for (const size_t node : std::vector(suspects.rbegin(), suspects.rend())) {
    for (size_t i = 0; i < graph[node].inputs.size(); ++i) {
      if (remembered.contains(node) || reference::reads_history(graph[node].op, i))
        remembered.insert(graph[node].inputs[i]);
    }
  }
  for (size_t i = 0, count = hypotheses.size(); i < count; ++i) {
    if (hypotheses[i].change.is_decoy || !remembered.contains(hypotheses[i].ops.rbegin()->first))
      continue;
    hypotheses.push_back(Hypothesis(hypotheses[i]));
    hypotheses.back().only_in_rows = phase->cells.rows;
  }
}

void Search::generate_the_cheap_ones() {
  if (std::exchange(has_generated_, true)) return;
  for (const Generator& generator : generators()) {
    if (generator.is_dear) continue;
    for (Hypothesis& one : generate(generator, generator.add, budget_)) {
      // What may turn a pass into a failure is given no freedom to fit.
      if (inquiry_.is_pooled() && one.fault().is_general && one.is_fitted()) continue;
      (one.change.is_decoy      ? decoys_
       : one.fault().is_general ? general_
                                : listed_)
          .push_back(std::move(one));
    }
  }
}

// The promising ones, the best first. Those that the budget has no room for are the dearest.
Hypotheses Search::screened(Hypotheses hypotheses, bool on_glance, Budget& budget) const {
  const Scene& scene = on_glance ? inquiry_.glance() : inquiry_.probe();
  std::multimap<double, size_t> by_turn;
  std::vector<double> works;
  for (const Hypothesis& one : hypotheses) {
    works.push_back(evaluations_of(one, on_glance) * scene.work_under(&one, false));
    const double turn =
        on_glance ? works.back() / one.change.odds / static_cast<double>(one.ops.size()) : 0;
    by_turn.emplace(turn, works.size() - 1);
  }
  std::vector<size_t> tried;
  for (const auto& [turn, index] : by_turn) {
    if (budget.spend_if_left(works[index])) tried.push_back(index);
  }
  std::vector<std::optional<double>> misfits(hypotheses.size());
  inquiry_.plan().options.compute.for_each({0, tried.size()}, [&](size_t i) {
    throw_if_interrupted();
    Hypothesis& one = hypotheses[tried[i]];
    misfits[tried[i]] = unless_it_fails(
        [&] { return on_glance ? inquiry_.try_on_glance(one) : inquiry_.try_on_probe(one); });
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
  Budget for_glances = budget_.share(share_of_a_stage);
  hypotheses = screened(std::move(hypotheses), true, for_glances);
  Budget for_probes = budget_.share(share_of_a_stage);
  hypotheses = screened(std::move(hypotheses), false, for_probes);
  // Many forms of one fault must not crowd out another.
  std::map<const Fault*, size_t> forms;
  for (size_t i = 0, count = 0; i < hypotheses.size() && (count == 0 || budget_.left() > 0); ++i) {
    if (forms[hypotheses[i].change.fault]++ > 0 && count >= most_proofs) continue;
    ++count;
    if (auto proof =
            unless_it_fails([&] { return inquiry_.prove(hypotheses[i], tried_, budget_); }))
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

void Search::try_dear() {
  if (inquiry_.is_pooled()) return;
  for (const Generator& generator : generators()) {
    Budget for_generating = budget_.share(share_of_a_stage);
    if (generator.is_dear) test(generate(generator, generator.add, for_generating));
  }
}

bool Search::has_a_decoy(const Proof& proof) {
  if (proof.is_sharp || proof.hypothesis.change.guess.only_noisier) return false;
  generate_the_cheap_ones();
  Hypotheses decoys = decoys_;
  const reference::Node& last = inquiry_.plan().graph[proof.hypothesis.ops.rbegin()->first];
  if (inquiry_.scene().suspects().size() > 1 && !excuses_a_factor(proof, last)) {
    Hypothesis factor{changes::factor_on(last), proof.hypothesis.ops};
    for (auto& [node, suppose] : factor.ops) suppose = factor.change.suppose;
    if (inquiry_.try_on_glance(factor) && inquiry_.try_on_probe(factor)) decoys.push_back(factor);
  }
  return std::ranges::any_of(decoys, [&](const Hypothesis& decoy) {
    return rivals(inquiry_.misfit_of(decoy, {}, budget_), proof.misfit());
  });
}

Hypotheses Search::generate_like(const Hypothesis& known) {
  const Change& change = known.change;
  const auto again = [&](const Suspect& suspect, Changes& changes) {
    if (change.for_another_op) {
      if (auto same = change.for_another_op(suspect.clue)) changes.push_back(std::move(*same));
      return;
    }
    known.generator->add(suspect, changes);
    std::erase_if(changes, [&](const Change& one) { return one.fault != change.fault; });
  };
  Budget for_generating = budget_.share(share_of_a_recall);
  return generate(*known.generator, again, for_generating);
}

std::optional<Proof> Search::recall(const Hypothesis& known, bool is_of_another_site) {
  const Change& change = known.change;
  Hypotheses alike = generate_like(known);
  const reference::Graph& graph = inquiry_.plan().graph;
  const auto same = std::ranges::find_if(alike, [&](const Hypothesis& one) {
    return !change.key.empty() && one.change.key == change.key &&
           one.only_in_rows == known.only_in_rows &&
           (jobs_of(one, graph) == jobs_of(known, graph) ||
            (is_of_another_site && one.ops.size() == 1 && known.ops.size() == 1));
  });
  if (same != alike.end()) {
    Hypothesis fixed = *same;
    fixed.change.guess = change.guess;
    fixed.change.starts.clear();
    auto proof = unless_it_fails([&]() -> std::optional<Proof> {
      if (!inquiry_.try_on_glance(fixed)) return {};
      if (auto sharp = inquiry_.prove_on_probe(fixed); sharp || is_of_another_site) return sharp;
      return inquiry_.prove(fixed, 1, budget_);
    });
    if (proof) return proof;
  }
  // Such as another layer's weights, which differ from layer to layer.
  if (is_of_another_site || change.for_another_op) return {};
  std::erase_if(
      alike, [&](const Hypothesis& one) { return jobs_of(one, graph) != jobs_of(known, graph); });
  Budget for_glances = budget_.share(share_of_a_recall);
  alike = screened(std::move(alike), true, for_glances);
  if (alike.empty() || alike.front().is_fitted()) return {};
  return unless_it_fails([&] { return inquiry_.prove_on_probe(alike.front()); });
}

}  // namespace lockstep
