// An op that is left out, or whose result is scaled, not written, or another row's.

#include <fmt/format.h>

#include "harness/changes/functions.hpp"
#include "harness/changes/row_moves.hpp"
#include "harness/numerics/noise.hpp"

namespace lockstep::changes {
namespace {

using reference::Node;

void add_skips(const Suspect& suspect, Changes& changes) {
  const Node& node = suspect.node();
  if (reference::is_exact(node.op)) return;
  for (size_t input = 0; input < node.inputs.size(); ++input) {
    const Node& passed = suspect.input(input);
    if (passed.type.row(suspect.clue.timeline.longest()).cols() != suspect.cols()) continue;
    const auto suppose = [input](Trial& trial, auto&&...) {
      change_result(trial,
                    [&](Matrix& values) { values = trial.inputs[input]->slice(values.rows); });
    };
    if (node.role == SiteKind::QNorm || node.role == SiteKind::KNorm) {
      changes.push_back({&fault_named("qk-norm-skipped"), "", suppose, "skip"});
    } else {
      changes.push_back({&fault_named("op-skipped"),
                         fmt::format("{} is just {}", name_of(node), name_of(passed)), suppose,
                         fmt::format("skip {} {} of {}", reference::signature_of(node.op).name,
                                     input, node.inputs.size())});
    }
  }
}

// A model may spell an activation out in several steps.
void add_functions(const Suspect& suspect, Changes& changes) {
  const Node& node = suspect.node();
  if (!reference::has_steps(node.op) || reference::is_exact(node.op) || node.inputs.size() != 1 ||
      suspect.input(0).type.row().cols() != suspect.cols())
    return;
  for (const reference::Primitive* function : functions_of_one_value()) {
    const auto suppose = [function](Trial& trial, auto&&...) {
      change_result(trial, [function, &trial](Matrix& values) {
        values = trial.inputs[0]->slice(values.rows);
        for (double& value : values.values) value = function->of_values(value, 0, 0);
      });
    };
    changes.push_back({&fault_named("wrong-function"),
                       fmt::format("{} is {}", name_of(node), function->name), suppose,
                       std::string(function->name)});
  }
}

// Unlike change_result(), this serves a product that computes only some outputs.
void multiply(Trial& trial, double factor) {
  trial.instead = [&trial, factor] {
    Matrix values = trial.formula();
    for (double& value : values.values) value = factor == 0 ? 0 : value * factor;
    return values;
  };
}

void add_factors(const Suspect& suspect, Changes& changes) {
  const Node& node = suspect.node();
  const std::string name = name_of(node);
  if (suspect.is_the_failing_site() || !reference::is_exact(node.op)) {
    const std::string key(node.site.name.text());
    changes.push_back({&fault_named("not-written"), name + " is 0",
                       [](Trial& trial, auto&&...) { multiply(trial, 0); }, key});
    changes.push_back(factor_on(node));
  }
  if (reference::is_exact(node.op)) return;
  // Truncating makes a value 0.7 roundoffs too small on average, each time that it is stored.
  for (const double times : {0.5, 1.0, 2.0}) {
    changes.push_back({.fault = &fault_named("precision-lower"),
                       .what = "",
                       .suppose = factor_on(node).suppose,
                       .key = fmt::format("truncated {}", times),
                       .guess = {1 - 0.7 * times * storage_roundoff(node, suspect.clue.numerics)},
                       .is_decoy = true});
  }
}

// A buffer that nothing wrote to still holds what the layer or the step before left there.
void add_leftovers(const Suspect& suspect, Changes& changes) {
  const Node& node = suspect.node();
  const Site earlier{node.site.name, node.site.layer - 1};
  const auto& graph = suspect.clue.graph;
  const auto other = std::ranges::find(graph, earlier, &Node::site);
  if (other != graph.end() && other->type.row() == node.type.row() &&
      suspect.is_at_hand(static_cast<size_t>(other - graph.begin()))) {
    changes.push_back({&fault_named("not-written"), "it is still " + name_of(*other),
                       [earlier](Trial& trial, const Guess& /*guess*/, const Clue& clue) {
                         change_result(trial, [earlier, read = clue.read](Matrix& values) {
                           values = read(earlier, values.rows);
                         });
                       },
                       "layer before"});
  }
  const auto of_step_before = [](Trial& trial, const Guess& /*guess*/, const Clue& clue) {
    change_result(trial, [&trial, read = clue.read](Matrix& values) {
      for (size_t row = values.rows.begin; row < values.rows.end; ++row) {
        if (const auto before = trial.timeline.previous(trial.timeline.step_mates(row).front()))
          std::ranges::copy(read(trial.site, {*before, *before + 1}).values, values[row].begin());
      }
    });
  };
  changes.push_back({&fault_named("not-written"), "it is left from the step before", of_step_before,
                     "step before"});
}

// For any other op, these are the same as moving the rows of its inputs.
void add_moved_rows(const Suspect& suspect, Changes& changes) {
  for (const RowMove& move : row_moves(suspect.clue)) {
    const auto suppose = [move](Trial& trial, const Guess& /*guess*/, const Clue& clue) {
      change_result(trial, [move, &trial, compute = clue.compute](Matrix& values) {
        move.apply(trial.timeline, compute, values);
      });
    };
    const std::string what = fmt::format("the result of {}", move.words);
    changes.push_back({&fault_named("wrong-input"), what, suppose, what});
  }
}

}  // namespace

Change factor_on(const Node& node) {
  const auto by_guess = [](Trial& trial, const Guess& guess, const Clue& /*clue*/) {
    multiply(trial, guess.value);
  };
  return {&fault_named("wrong-constant"),
          "a factor on " + name_of(node),
          by_guess,
          std::string(node.site.name.text()),
          {},
          1,
          starts_around(1)};
}

void in_result(const Suspect& suspect, Changes& changes) {
  const Node& node = suspect.node();
  if (node.type.dtype == reference::Dtype::Integer) return;
  add_skips(suspect, changes);
  add_functions(suspect, changes);
  add_factors(suspect, changes);
  if (!suspect.is_the_failing_site() || node.type.has(reference::AxisMark::Key)) return;
  add_leftovers(suspect, changes);
  if (reference::reads_cache(node.op) || node.site.layout() == SiteLayout::RotaryHeads)
    add_moved_rows(suspect, changes);
}

}  // namespace lockstep::changes
