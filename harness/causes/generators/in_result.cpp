// An op that is left out, or whose result is scaled, not written, or another row's.

#include <fmt/format.h>

#include "harness/causes/generators/functions.hpp"
#include "harness/causes/generators/generators.hpp"
#include "harness/causes/generators/row_moves.hpp"
#include "harness/numerics/noise.hpp"

namespace lockstep::generators {
namespace {

using reference::Node;

// Whether it is a norm from which Q or K follows with no product between.
bool is_a_norm_of_heads(const Suspect& suspect) {
  if (reference::norm_of(suspect.fused_op(suspect.index)) == nullptr) return false;
  std::set<size_t> reached{suspect.index};
  for (size_t index = suspect.index + 1; index < suspect.graph.size(); ++index) {
    const Node& node = suspect.graph[index];
    if (node.site.layer != suspect.node.site.layer) break;
    if (std::ranges::none_of(node.inputs, [&](size_t input) { return reached.contains(input); }))
      continue;
    if (reference::reads_cache(node.op))
      return reached.contains(node.inputs[0]) || reached.contains(node.inputs[1]);
    if (!reference::multiplies_by_weights(node.op)) reached.insert(index);
  }
  return false;
}

void add_skips(Suspect& suspect) {
  const Node& node = suspect.node;
  if (reference::is_exact(node.op)) return;
  const auto passing_on = [](size_t input) {
    return [input](Trial& trial) {
      trial.change_result(
          [&trial, input](Matrix& values) { values = trial.inputs[input]->slice(values.rows); });
    };
  };
  if (is_a_norm_of_heads(suspect)) suspect.add_to_fused("qk-norm-skipped", "", passing_on(0));
  for (size_t input = 0; input < node.inputs.size(); ++input) {
    const Node& passed = suspect.input(input);
    if (passed.type.row(suspect.timeline.longest()).cols() != suspect.cols() ||
        passed.stream != node.stream)
      continue;
    suspect
        .add("op-skipped", fmt::format("{} is just {}", name_of(node), name_of(passed)),
             passing_on(input))
        .with_key(fmt::format("skip {} {} of {}", reference::signature_of(node.op).name, input,
                              node.inputs.size()));
  }
}

// A model may spell an activation out in several steps.
void add_functions(Suspect& suspect) {
  const Node& node = suspect.node;
  if (!reference::has_steps(node.op) || reference::is_exact(node.op) || node.inputs.size() != 1 ||
      suspect.input(0).type.row().cols() != suspect.cols())
    return;
  for (const reference::Primitive* function : functions_of_one_value()) {
    suspect
        .add("wrong-function", fmt::format("{} is {}", name_of(node), function->name),
             [function](Trial& trial) {
               trial.change_result([function, &trial](Matrix& values) {
                 values = trial.inputs[0]->slice(values.rows);
                 for (double& value : values.values) value = function->of_values(value, 0, 0);
               });
             })
        .with_key(std::string(function->name));
  }
}

// By the trial's value, or by 0 without one. Unlike change_result(), this serves a product that
// computes only some outputs.
void multiply_result(Trial& trial) {
  trial.instead = [&trial] {
    Matrix values = trial.formula();
    for (double& value : values.values) value = std::isnan(trial.value) ? 0 : value * trial.value;
    return values;
  };
}

void add_factors(Suspect& suspect) {
  const Node& node = suspect.node;
  if (suspect.is_the_failing_site() || !reference::is_exact(node.op)) {
    const std::string key(node.site.name.text());
    suspect.add("not-written", name_of(node) + " is 0", multiply_result).with_key(key);
    suspect.add(factor_on(suspect.graph, {suspect.index})).with_key(key);
  }
  if (reference::is_exact(node.op)) return;
  // Truncating makes a value 0.7 roundoffs too small on average, each time that it is stored.
  for (const double times : {0.5, 1.0, 2.0}) {
    Hypothesis& truncated =
        suspect.add("precision-lower", fmt::format("truncated {} times", times), multiply_result);
    truncated.value = 1 - 0.7 * times * storage_roundoff(node, suspect.numerics);
    truncated.is_null = true;
  }
}

// A buffer that nothing wrote to still holds what the layer or the step before left there.
void add_leftovers(Suspect& suspect) {
  const Node& node = suspect.node;
  const auto other =
      std::ranges::find(suspect.graph, Site{node.site.name, node.site.layer - 1}, &Node::site);
  const auto earlier = static_cast<size_t>(other - suspect.graph.begin());
  if (other != suspect.graph.end() && other->type.row() == node.type.row() &&
      other->stream == node.stream && suspect.is_at_hand(earlier)) {
    suspect
        .add("not-written", "it is still " + name_of(*other),
             [earlier](Trial& trial) {
               trial.change_result([earlier, &trial](Matrix& values) {
                 values = trial.read(earlier, values.rows);
               });
             })
        .with_key("layer before");
  }
  suspect.add(
      "not-written", "it is left from the step before", [own = suspect.index](Trial& trial) {
        trial.change_result([own, &trial](Matrix& values) {
          for (size_t row = values.rows.begin; row < values.rows.end; ++row) {
            if (const auto before = trial.timeline.previous(trial.timeline.step_mates(row).front()))
              std::ranges::copy(trial.read(own, {*before, *before + 1}).values,
                                values[row].begin());
          }
        });
      });
}

// For any other op, these are the same as moving the rows of its inputs.
void add_moved_rows(Suspect& suspect) {
  for (const RowMove& move : row_moves(suspect)) {
    suspect.add(
        "wrong-input", fmt::format("the result of {}", move.words),
        [move, compute = suspect.compute](Trial& trial) {
          trial.change_result([&](Matrix& values) { move.apply(trial.timeline, compute, values); });
        });
  }
}

}  // namespace

Hypothesis factor_on(const reference::Graph& graph, const std::vector<size_t>& nodes) {
  Hypothesis factor{
      &fault_named("wrong-constant"), "a factor on " + name_of(graph[nodes.back()]), {}};
  for (const size_t node : nodes) factor.ops[node] = multiply_result;
  return factor.fitted_around(1);
}

void in_result(Suspect& suspect) {
  const Node& node = suspect.node;
  if (node.type.dtype == reference::Dtype::Integer) return;
  add_skips(suspect);
  add_functions(suspect);
  add_factors(suspect);
  if (!suspect.is_the_failing_site() || node.type.has(reference::AxisMark::Key)) return;
  add_leftovers(suspect);
  if (reference::reads_cache(node.op) || node.site.layout() == SiteLayout::RotaryHeads)
    add_moved_rows(suspect);
}

}  // namespace lockstep::generators
