#pragma once

#include <deque>

#include "harness/causes/hypothesis.hpp"
#include "reference/graph/lifting.hpp"

namespace lockstep {

// An op that may be at fault: that of a failing site, or one in the span before it. Generators read
// it, and add their hypotheses to it.
struct Suspect {
  const reference::Graph& graph;
  const reference::Lifted& lifted;
  const size_t index;
  const Timeline& timeline;  // of its own stream, as are these rows
  const Numerics& numerics;
  RowRange rows;  // that are being looked at
  size_t first_wrong_row;
  size_t worst_row;
  bool inputs_are_recorded;

  // Some rows of the failing site. The noise is not_judged where a value is held out.
  const size_t failing_site;
  const Matrix& actual;
  const Matrix& exact;
  const Matrix& noise;

  std::function<Matrix(size_t node, RowRange)> read;  // a hypothesis uses Trial::read instead
  std::function<Matrix(RowRange)> compute;            // what the op gives without any fault
  std::function<bool(size_t node)> is_at_hand;        // its values can be had for little work
  // The squared residual of the worst row, in units of the noise. It is infinite once the search
  // has no time left.
  std::function<double(const Hypothesis&)> misfit_under = {};
  // For work that a generator does by itself. Returns whether there is time left.
  std::function<bool(double nanoseconds)> charge = {};

  const reference::Node& node = graph[index];
  std::deque<Hypothesis> found = {};

  const reference::Node& input(size_t i) const { return graph[node.inputs[i]]; }
  size_t cols() const { return node.type.row(timeline.longest()).cols(); }
  bool is_the_failing_site() const { return index == failing_site; }
  // The op that a node amounts to: the lifted one if there is one, and else its own.
  const reference::Op& fused_op(size_t of_node) const;

  Hypothesis make(std::string_view fault, std::string what, Alteration change) const;
  Hypothesis& add(Hypothesis hypothesis) { return found.emplace_back(std::move(hypothesis)); }
  Hypothesis& add(std::string_view fault, std::string what, Alteration change);
  // For a change that is written for fused_op().
  Hypothesis& add_to_fused(std::string_view fault, std::string what, Alteration change);
};

// "layers.2.attn_norm", or for a value that no trace holds, "an unnamed value in layer 2".
std::string name_of(const reference::Node& node);
// "3" or "3-5"
std::string in_words(RowRange range);
// From `low` to `high`, each `factor` times the last.
std::vector<double> geometric(double low, double high, double factor);

}  // namespace lockstep
