#pragma once

#include "harness/numerics/numerics.hpp"
#include "harness/trace/aligned.hpp"
#include "harness/trace/filter.hpp"
#include "reference/graph/graph.hpp"

namespace lockstep {

struct ReplayOptions {
  SiteFilter filter;
  RowSet rows;  // to judge
  Numerics numerics;
  reference::Compute compute;
};

// A trace laid over a graph: which sites it gives, and which must be computed.
class ReplayPlan {
 public:
  // Throws if a site of the trace does not fit the graph.
  ReplayPlan(const AlignedTrace& aligned, reference::Graph of_model, const ReplayOptions& how);

  const AlignedTrace& trace;
  const Timeline& timeline;
  const ReplayOptions& options;
  const reference::Graph graph;

  // The size of the graph if it has no such node.
  size_t index_of(Site site) const;
  RowShape shape_of(size_t index) const { return graph[index].type.row(timeline.longest()); }
  // Weights, and what follows from them alone, are in no trace and count as recorded.
  bool is_constant(size_t index) const {
    return !graph[index].type.has(reference::AxisMark::Token);
  }
  Matrix read(size_t index, RowRange rows) const;
  RowSet rows_to_judge(size_t index) const;
  RowSet trusted_rows(size_t index) const;

  // Whether a later site reads rows of this one that the trace lacks.
  bool is_computed(size_t index) const { return computed_[index]; }
  // The latest recorded site that a computed input goes back to. None if every input is recorded.
  std::optional<Site> span_start(size_t index) const;

 private:
  void plan_spans();

  std::vector<bool> computed_;
  std::map<Site, size_t> indices_;
  // By computed node: the latest recorded node that it goes back to, or none for the token ids.
  std::vector<std::optional<size_t>> starts_;
};

}  // namespace lockstep
