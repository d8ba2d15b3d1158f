// An op that reads another site, layer, row, step or sequence.

#include <fmt/format.h>

#include "harness/causes/generators/generators.hpp"
#include "harness/causes/generators/row_moves.hpp"

namespace lockstep::generators {
namespace {

using reference::Node;

bool is_integer(const Node& node) { return node.type.dtype == reference::Dtype::Integer; }

bool are_alike(const Node& a, const Node& b) {
  return a.type.row().cols() == b.type.row().cols() && a.stream == b.stream &&
         is_integer(a) == is_integer(b) && !a.type.has(reference::AxisMark::Key) &&
         !b.type.has(reference::AxisMark::Key);
}

// Those that an engine could have at hand when it comes to the op: nothing that follows from it, or
// that is in a later layer. The nearest come first.
std::vector<size_t> nodes_near(const Suspect& suspect) {
  const reference::Graph& graph = suspect.graph;
  const int layer = suspect.node.site.layer;
  std::set<size_t> following{suspect.index};
  std::vector<size_t> near;
  for (size_t index = suspect.index + 1; index < graph.size() && graph[index].site.layer == layer;
       ++index) {
    const auto follows = [&](size_t input) { return following.contains(input); };
    if (std::ranges::any_of(graph[index].inputs, follows)) {
      following.insert(index);
    } else {
      near.push_back(index);
    }
  }
  for (size_t index = suspect.index; index-- > 0;) near.push_back(index);
  return near;
}

// The node that this one is a copy of, or else itself.
size_t original_of(size_t node, const reference::Graph& graph) {
  while (reference::is_exact(graph[node].op) && graph[node].inputs.size() == 1 &&
         are_alike(graph[node], graph[graph[node].inputs[0]]))
    node = graph[node].inputs[0];
  return node;
}

// Whether the op is a residual's sum, and `other` is the norm of the stream that it adds to.
bool is_the_normed_stream(const Suspect& suspect, size_t input, size_t other) {
  const size_t norm = original_of(other, suspect.graph);
  if (reference::norm_of(suspect.fused_op(norm)) == nullptr || suspect.node.inputs.size() < 2 ||
      reference::kind_of(suspect.fused_op(suspect.index)) != reference::OpKind::Other)
    return false;
  const size_t normed = suspect.lifted.contains(norm)
                            ? suspect.lifted.at(norm).inputs[0].node.value()
                            : suspect.graph[norm].inputs[0];
  return original_of(normed, suspect.graph) ==
         original_of(suspect.node.inputs[input], suspect.graph);
}

void add_other_sites(Suspect& suspect, size_t input) {
  const Node& node = suspect.node;
  const Node& own = suspect.input(input);
  size_t left = suspect.is_the_failing_site() ? 48 : 12;
  for (const size_t index : nodes_near(suspect)) {
    const Node& other = suspect.graph[index];
    // Another layer's keys are for the search among keys.
    const bool is_cached =
        reference::reads_cache(node.op) && input > 0 && other.site.layer != own.site.layer;
    if (&other == &own || is_cached || !are_alike(own, other) || !suspect.is_at_hand(index))
      continue;
    if (left-- == 0) return;
    const auto place =
        static_cast<size_t>(std::ranges::find(node.inputs, index) - node.inputs.begin());
    // Keys have been rounded as the cache does.
    const bool is_held = place < node.inputs.size() && reference::reads_other_rows(node.op, place);
    const auto replace = [=](Trial& trial) {
      trial.change_input(input, [&](Matrix& values) {
        values = is_held ? *trial.inputs[place] : trial.read(index, values.rows);
      });
      trial.ties[input] = is_held ? trial.ties[place] : nullptr;
    };
    if (reference::reads_cache(node.op) && input == 2 && place == 1) {
      suspect.add("cache-k-as-v", "", replace);
    } else if (is_the_normed_stream(suspect, input, index)) {
      suspect.add("residual-normed", "", replace);
    } else {
      suspect
          .add("wrong-input", fmt::format("{} in place of {}", name_of(other), name_of(own)),
               replace)
          .with_key(fmt::format("{} {} for {}", node.site.layer - other.site.layer,
                                other.site.name.text(), own.site.name.text()));
    }
  }
}

void add_swaps(Suspect& suspect, size_t input) {
  const Node& node = suspect.node;
  for (size_t other = 0; other < input; ++other) {
    if (!are_alike(suspect.input(input), suspect.input(other)) ||
        reference::reads_of(node.op, input) != reference::reads_of(node.op, other))
      continue;
    const auto swap = [=](Trial& trial) {
      std::swap(trial.inputs[input], trial.inputs[other]);
      std::swap(trial.ties[input], trial.ties[other]);
    };
    suspect
        .add("wrong-input",
             fmt::format("{} and {} swapped", name_of(suspect.input(other)),
                         name_of(suspect.input(input))),
             swap)
        .with_key(fmt::format("swap {} {} of {}", other, input, node.inputs.size()));
  }
}

void add_moves(Suspect& suspect, const std::vector<size_t>& inputs, const std::string& words) {
  for (const RowMove& move : row_moves(suspect)) {
    suspect.add("wrong-input", fmt::format("{} from {}", words, move.words), [=](Trial& trial) {
      for (const size_t input : inputs) {
        const auto read = std::bind_front(trial.read, trial.node.inputs[input]);
        trial.change_input(input,
                           [&](Matrix& values) { move.apply(trial.timeline, read, values); });
      }
    });
  }
}

void add_arithmetic(Suspect& suspect, size_t input) {
  const auto add = [&](std::string_view fault, const std::string& what, double factor,
                       double term) {
    suspect.add(fault, what, [=](Trial& trial) {
      trial.change_input(input, [&](Matrix& values) {
        for (double& value : values.values) value = factor * value + term;
      });
    });
  };
  const std::string name = name_of(suspect.input(input));
  if (!is_integer(suspect.input(input))) return add("wrong-constant", "the sign of " + name, -1, 0);
  for (const double term : {1, -1}) add("wrong-input", fmt::format("{} {:+}", name, term), 1, term);
}

}  // namespace

void in_inputs(Suspect& suspect) {
  std::vector<size_t> inputs;
  for (size_t input = 0; input < suspect.node.inputs.size(); ++input) {
    add_other_sites(suspect, input);
    add_swaps(suspect, input);
    add_arithmetic(suspect, input);
    if (suspect.input(input).stream != suspect.node.stream) continue;
    add_moves(suspect, {input}, name_of(suspect.input(input)));
    inputs.push_back(input);
  }
  if (inputs.size() > 1 && !reference::reads_cache(suspect.node.op))
    add_moves(suspect, inputs, "every input");
}

}  // namespace lockstep::generators
