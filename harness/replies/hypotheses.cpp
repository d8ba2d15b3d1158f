#include "harness/replies/hypotheses.hpp"

#include <fmt/format.h>

#include "harness/causes/generators/generators.hpp"
#include "harness/replay/power.hpp"

namespace lockstep::replies {
namespace {

using namespace generators;

// Those that need none of the engine's values to make their hypotheses.
constexpr std::array blind_generators = {
    in_settings, in_rope,      in_norms_and_gates, in_stored_weights, in_positions, in_masks,
    in_routing,  in_precision, in_steps,           in_weights,        in_inputs,    in_result,
    in_sums};

std::vector<size_t> nodes_of(const Hypothesis& hypothesis) {
  std::vector<size_t> nodes;
  nodes.reserve(hypothesis.ops.size());
  for (const auto& [node, change] : hypothesis.ops) nodes.push_back(node);
  return nodes;
}

// Two generators may offer the same fitted constant, each in its own way.
Hypotheses without_repeats(Hypotheses all) {
  std::set<std::tuple<const Fault*, std::string, std::vector<size_t>>> seen;
  std::erase_if(all, [&](const Hypothesis& one) {
    return one.is_fitted() && !seen.emplace(one.fault, one.what, nodes_of(one)).second;
  });
  return all;
}

}  // namespace

Suppositions::Suppositions(const Standard& standard, double temperature)
    : standard_(standard), lifted_(reference::lift(standard.graph)), temperature_(temperature) {}

Hypotheses Suppositions::of_each_op(std::span<void (*const)(Suspect&)> generators,
                                    const Timeline& timeline) const {
  const Matrix unknown;
  Hypotheses singles;
  for (size_t index = 0; index < graph_.size(); ++index) {
    if (graph_[index].type.has(reference::AxisMark::Key)) continue;  // no logit depends on it
    Suspect suspect{.graph = graph_,
                    .lifted = lifted_,
                    .index = index,
                    .timeline = timeline,
                    .numerics = standard_.numerics,
                    .rows = {0, timeline.size()},
                    .first_wrong_row = 0,
                    .worst_row = 0,
                    .inputs_are_recorded = false,
                    .failing_site = 0,
                    .actual = unknown,
                    .exact = unknown,
                    .noise = unknown,
                    .read = [](size_t, RowRange) { return Matrix(); },
                    .compute = {},
                    .is_at_hand =
                        [&](size_t node) {
                          return node < index &&
                                 graph_[node].site.layer == graph_[index].site.layer;
                        }};
    for (const auto add : generators) add(suspect);
    for (Hypothesis& one : suspect.found) {
      if (!one.fault->is_general() && !one.is_null && !one.only_adds_noise)
        singles.push_back(std::move(one));
    }
  }
  return singles;
}

Hypothesis Suppositions::temperature() const {
  return {.fault = &fault_named("temperature-applied"),
          .what = "",
          .ops = {},
          .own = temperature_,
          .starts = {1, 0.3}};
}

Hypotheses Suppositions::directions(const Timeline& timeline) const {
  Hypotheses found;
  const auto singles = of_each_op(std::span(blind_generators).first(2), timeline);
  for (const auto& [name, step] : {std::pair{"rope-theta", 0.9}, {"attn-scale", 0.99}}) {
    Hypothesis joint{&fault_named(name), "", {}};
    for (const Hypothesis& single : singles) {
      if (single.fault != joint.fault) continue;
      // Layers of different kinds may each have a value of their own.
      joint.ops[single.ops.begin()->first] = [single,
                                              value = step * single.own.value()](Trial& trial) {
        trial.value = value;
        single.ops.begin()->second(trial);
      };
    }
    if (!joint.ops.empty()) found.push_back(std::move(joint));
  }
  // The last node gives the logits, so a factor there is one on every reply's own temperature.
  found.push_back(factor_on(graph_, {graph_.size() - 1}).with_value(1.01));
  found.back().fault = temperature().fault;
  return found;
}

Hypotheses Suppositions::gains() const {
  Hypotheses all;
  for (const size_t node : sublayer_outputs(graph_)) all.push_back(factor_on(graph_, {node}));
  return all;
}

Hypothesis Suppositions::quantised_weights(int bits) const {
  reference::Scheme scheme{.bits = bits, .block_cols = 32};
  // As ggml's Q4_0 and Q5_0.
  if (bits < 8) scheme.rule = reference::Scheme::Rule::SignedExtreme;
  scheme.narrow = reference::Scheme::Narrow::StoredScale;
  Hypothesis quantised{&fault_named("other-weights"), "they are quantised in blocks of 32", {}};
  for (size_t index = 0; index < graph_.size(); ++index) {
    if (reference::large_weights(graph_[index].op) != nullptr)
      quantised.ops[index] = [scheme](Trial& trial) { trial.weight_scheme = scheme; };
  }
  return quantised.with_value(bits);
}

// A window of n keys first shows at position n.
Hypotheses Suppositions::windows(int32_t first_wrong_position) const {
  const auto position = static_cast<size_t>(first_wrong_position);
  std::map<size_t, std::vector<size_t>> by_own_window;
  std::set<size_t> sizes{position, position - 1, position - 2};
  for (size_t size = 16; size <= position; size *= 2) sizes.insert(size);
  for (size_t index = 0; index < graph_.size(); ++index) {
    if (!reference::is_attention(graph_[index].op)) continue;
    const size_t own = reference::attention_shape(graph_[index].op)->window;
    by_own_window[own].push_back(index);
    if (own > 0) sizes.insert({own - 1, own + 1});
  }
  Hypotheses all;
  for (const auto& [own, nodes] : by_own_window) {
    for (const size_t size : sizes) {
      if (size == 0 || size == own || size > std::max(position, own) + 1) continue;
      Hypothesis& one =
          all.emplace_back(Hypothesis{&fault_named("wrong-constant"), "the sliding window", {}});
      for (const size_t node : nodes)
        one.ops[node] = [size](Trial& trial) {
          reference::attention_shape(trial.op)->window = size;
        };
      one.with_value(static_cast<double>(size),
                     own > 0 ? std::optional<double>(own) : std::nullopt);
    }
  }
  return all;
}

std::array<Hypotheses, 4> Suppositions::all(const Timeline& timeline, int32_t first_wrong_position,
                                            std::optional<int> layer) const {
  const auto layer_of = [&](const auto& op) { return graph_[op.first].site.layer; };
  const auto is_elsewhere = [&](const Hypothesis& one) {
    return layer > 0 && layer_of(*one.ops.begin()) != layer;
  };
  Hypotheses singles = of_each_op(blind_generators, timeline);
  std::erase_if(singles, is_elsewhere);

  std::array<Hypotheses, 4> tiers{
      windows(first_wrong_position), gains(), {quantised_weights(8), quantised_weights(4)}, {}};
  tiers[0].push_back(temperature());
  std::erase_if(tiers[1], is_elsewhere);
  for (Hypothesis& gain : tiers[1]) gain.starts = {1};
  // Of those that differ only in their ops, the one that changes all of them comes first.
  std::set<std::pair<const Fault*, std::optional<std::string>>> kinds;
  const size_t layers = reference::layers_of(graph_);
  for (Hypothesis& one : without_repeats(with_joint_ones(singles, graph_))) {
    std::set<int> touched;
    for (const auto& op : one.ops) touched.insert(layer_of(op));
    // Some models have only one layer in six of a kind.
    if (!layer && *touched.rbegin() != no_layer && 8 * touched.size() <= layers) continue;
    const bool is_everywhere = kinds.emplace(one.fault, one.key).second;
    const bool changes_a_product =
        reference::multiplies_by_weights(graph_[one.ops.rbegin()->first].op);
    tiers[(changes_a_product ? 2 : 0) + (is_everywhere ? 0 : 1)].push_back(std::move(one));
  }
  return tiers;
}

}  // namespace lockstep::replies
