#pragma once

#include "harness/trace/trace.hpp"
#include "reference/graph/graph.hpp"

namespace lockstep::matching {

// Some columns of a loose tensor.
struct Part {
  size_t tensor = 0;
  size_t column = 0;
  size_t width = 0;

  bool overlaps(const Part& other) const {
    return tensor == other.tensor && column < other.column + other.width &&
           other.column < column + width;
  }
  auto operator<=>(const Part&) const = default;
};

// A distance is 0 for equal values, about their relative error if that is small, and 1 for
// unrelated ones. A stray factor counts for little.
struct Candidate {
  Part part;
  double distance = 1;
};

// The first recorded rows of a trace, by which its loose tensors are told apart.
class Probe {
 public:
  Probe(const Trace& of_engine, const reference::Graph& of_model, QkOrder stored, QkOrder wanted);

  // The parts that have a node's size: whole tensors, and the ends of fused ones.
  std::vector<Part> parts_for(size_t node) const;
  bool suits(size_t node, const Part& part) const;
  // Those that are related to these values of the node, the nearest first.
  std::vector<Candidate> candidates(size_t node, const Matrix& values) const;
  double distance(size_t node, const Matrix& values, const Part& part) const;

  // Laid out as the node's values.
  Matrix values_of(size_t node, const Part& part) const;
  // Of a site that the trace has under our name.
  std::optional<Matrix> recorded(size_t node) const;

  const Trace& trace;
  const reference::Graph& graph;
  const RowRange rows;

 private:
  // Some columns of each row, scaled to a length of 1. Most tensors are unrelated, which these few
  // values show.
  struct Sketch {
    std::vector<float> values;
    bool has_an_empty_row = false;
  };
  using Sketches = std::vector<std::pair<Part, Sketch>>;

  Sketch sketch_of(const std::function<double(size_t row, size_t column)>& value_at,
                   size_t cols) const;
  const Sketches& sketches_for(size_t node) const;
  std::vector<Part> parts_like(size_t node, const Matrix& values) const;

  RowShape shape_of(size_t node) const { return graph[node].type.row(trace.timeline.longest()); }
  // For each of the node's columns, the tensor's.
  std::vector<size_t> columns_of(size_t node, const Part& part) const;

  QkOrder stored_;
  QkOrder wanted_;
  std::vector<std::vector<float>> values_;  // by tensor; empty if it lacks some of the rows
  // By a node's width, and that of its heads if their columns may be in another order.
  mutable std::map<std::pair<size_t, size_t>, Sketches> sketches_;
};

}  // namespace lockstep::matching
