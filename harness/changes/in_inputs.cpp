// An op that reads another site, layer, row, step or sequence.

#include <fmt/format.h>

#include "harness/changes/row_moves.hpp"

namespace lockstep::changes {
namespace {

using reference::Node;

bool is_integer(const Node& node) { return node.type.dtype == reference::Dtype::Integer; }

bool are_alike(const Node& a, const Node& b) {
  return a.type.row().cols() == b.type.row().cols() && is_integer(a) == is_integer(b) &&
         !a.type.has(reference::AxisMark::Key) && !b.type.has(reference::AxisMark::Key);
}

// Those that an engine could have at hand when it comes to the op: nothing that follows from it, or
// that is in a later layer. The nearest come first.
std::vector<size_t> nodes_near(const Suspect& suspect) {
  const reference::Graph& graph = suspect.clue.graph;
  const int layer = suspect.node().site.layer;
  std::set<size_t> following{suspect.index()};
  std::vector<size_t> near;
  for (size_t index = suspect.index() + 1; index < graph.size() && graph[index].site.layer == layer;
       ++index) {
    const auto follows = [&](size_t input) { return following.contains(input); };
    if (std::ranges::any_of(graph[index].inputs, follows)) {
      following.insert(index);
    } else {
      near.push_back(index);
    }
  }
  for (size_t index = suspect.index(); index-- > 0;) near.push_back(index);
  return near;
}

const Fault& fault_of_input(const Node& node, size_t input, const Node& other, bool is_an_input) {
  using enum SiteKind;
  if (node.role == AttnContext && input == 2 && is_an_input) return fault_named("cache-k-as-v");
  const bool is_normed = (node.role == AttnResidual && other.role == AttnNorm) ||
                         (node.role == LayerOut && other.role == FfnNorm);
  if (input == 0 && is_normed && other.site.layer == node.site.layer)
    return fault_named("residual-normed");
  return fault_named("wrong-input");
}

void add_other_sites(const Suspect& suspect, size_t input, Changes& changes) {
  const Node& node = suspect.node();
  const Node& own = suspect.input(input);
  size_t left = suspect.is_the_failing_site() ? 48 : 12;
  for (const size_t index : nodes_near(suspect)) {
    const Node& other = suspect.clue.graph[index];
    // Another layer's keys are for the search among keys.
    const bool is_cached =
        reference::reads_cache(node.op) && input > 0 && other.site.layer != own.site.layer;
    if (&other == &own || is_cached || !are_alike(own, other) || !suspect.is_at_hand(index))
      continue;
    if (left-- == 0) return;
    const auto place =
        static_cast<size_t>(std::ranges::find(node.inputs, index) - node.inputs.begin());
    const bool is_an_input = place < node.inputs.size();
    const auto suppose = [=, site = other.site](Trial& trial, const Guess& /*guess*/,
                                                const Clue& clue) {
      // Keys have been rounded as the cache does.
      const bool is_held = is_an_input && reference::reads_history(trial.op, place);
      change_input(trial, input, [&](Matrix& values) {
        values = is_held ? *trial.inputs[place] : clue.read(site, values.rows);
      });
      trial.ties[input] = is_held ? trial.ties[place] : nullptr;
    };
    const Fault& fault = fault_of_input(node, input, other, is_an_input && place == 1);
    changes.push_back(
        {&fault,
         fault.is_general ? fmt::format("{} in place of {}", name_of(other), name_of(own)) : "",
         suppose,
         fault.is_general ? fmt::format("{} {} for {}", node.site.layer - other.site.layer,
                                        other.site.name.text(), own.site.name.text())
                          : "input"});
  }
}

void add_swaps(const Suspect& suspect, size_t input, Changes& changes) {
  const Node& node = suspect.node();
  for (size_t other = 0; other < input; ++other) {
    if (!are_alike(suspect.input(input), suspect.input(other)) ||
        reference::reads_history(node.op, input) != reference::reads_history(node.op, other))
      continue;
    const auto swap = [=](Trial& trial, auto&&...) {
      std::swap(trial.inputs[input], trial.inputs[other]);
      std::swap(trial.ties[input], trial.ties[other]);
    };
    if (node.role == SiteKind::FfnAct) {
      changes.push_back({&fault_named("gate-up-swapped"), "", swap, "swap"});
    } else {
      changes.push_back({&fault_named("wrong-input"),
                         fmt::format("{} and {} swapped", name_of(suspect.input(other)),
                                     name_of(suspect.input(input))),
                         swap, fmt::format("swap {} {} of {}", other, input, node.inputs.size())});
    }
  }
}

void add_moves(const Suspect& suspect, const std::vector<size_t>& inputs, const std::string& words,
               Changes& changes) {
  for (const RowMove& move : row_moves(suspect.clue)) {
    const auto suppose = [=](Trial& trial, const Guess& /*guess*/, const Clue& clue) {
      for (const size_t input : inputs) {
        const auto read = std::bind_front(clue.read, clue.graph[clue.node.inputs[input]].site);
        change_input(trial, input,
                     [&](Matrix& values) { move.apply(trial.timeline, read, values); });
      }
    };
    const std::string what = fmt::format("{} from {}", words, move.words);
    changes.push_back({&fault_named("wrong-input"), what, suppose, what});
  }
}

// RoPE of a built-in family takes its positions from the timeline, and not from an input.
void add_moves_of_positions(const Suspect& suspect, Changes& changes) {
  for (const RowMove& move : row_moves(suspect.clue)) {
    const auto suppose = [move](Trial& trial, auto&&...) {
      trial.move_positions([&](size_t row) {
        const auto source = move.source_of(trial.timeline, row);
        return source ? trial.timeline[*source].position : 0;
      });
    };
    const std::string what = fmt::format("the position of {}", move.words);
    changes.push_back({&fault_named("wrong-input"), what, suppose, what});
  }
}

void add_arithmetic(const Suspect& suspect, size_t input, Changes& changes) {
  const auto add = [&](std::string_view fault, const std::string& what, double factor,
                       double term) {
    const auto suppose = [=](Trial& trial, auto&&...) {
      change_input(trial, input, [&](Matrix& values) {
        for (double& value : values.values) value = factor * value + term;
      });
    };
    changes.push_back({&fault_named(fault), what, suppose, what});
  };
  const std::string name = name_of(suspect.input(input));
  if (!is_integer(suspect.input(input))) return add("wrong-constant", "the sign of " + name, -1, 0);
  for (const double term : {1, -1}) add("wrong-input", fmt::format("{} {:+}", name, term), 1, term);
}

}  // namespace

void in_inputs(const Suspect& suspect, Changes& changes) {
  const Node& node = suspect.node();
  std::vector<size_t> by_row;
  for (size_t input = 0; input < node.inputs.size(); ++input) {
    if (!suspect.input(input).type.has(reference::AxisMark::Token)) continue;
    add_other_sites(suspect, input, changes);
    add_swaps(suspect, input, changes);
    add_arithmetic(suspect, input, changes);
    add_moves(suspect, {input}, name_of(suspect.input(input)), changes);
    by_row.push_back(input);
  }
  if (by_row.size() > 1 && !reference::reads_cache(node.op))
    add_moves(suspect, by_row, "every input", changes);
  if (node.role == SiteKind::QRope || node.role == SiteKind::KRope)
    add_moves_of_positions(suspect, changes);
}

}  // namespace lockstep::changes
