#pragma once

#include "harness/judge/op_replay.hpp"
#include "harness/trace/aligned.hpp"
#include "harness/trace/filter.hpp"

namespace lockstep {

struct ReplayOptions {
  SiteFilter filter;
  RowSet rows;  // to judge
  Numerics numerics;
  reference::Compute compute;
  bool names_causes = true;
};

// A trace laid over its model's graph: which sites it gives, and which must be computed.
class ReplayPlan {
 public:
  // Throws if a site of the trace does not fit the model.
  ReplayPlan(const AlignedTrace& aligned, const Model& of_model, const ReplayOptions& how);

  const AlignedTrace& trace;
  const Timeline& timeline;
  const Model& model;
  const ReplayOptions& options;
  const reference::Graph graph;

  size_t index_of(Site site) const;
  RowShape shape_of(size_t index) const { return graph[index].shape_for(timeline.longest()); }
  Matrix read(size_t index, RowRange rows) const {
    return trace.read(graph[index].site, shape_of(index), rows);
  }
  RowSet rows_to_judge(size_t index) const;
  RowSet trusted_rows(size_t index) const;

  // Whether a later site reads rows of this one that the trace lacks.
  bool is_computed(size_t index) const { return computed_[index]; }
  // The latest recorded site that a computed input goes back to. None if every input is recorded.
  std::optional<Site> span_start(size_t index) const;

 private:
  void plan_spans();

  std::vector<bool> computed_;
  std::vector<Site> starts_;  // by computed node
};

// Recomputes the sites of a plan. It holds the values of those that it is told to, and reads any
// other input from the trace. A copy shares what is held.
class Recomputer {
 public:
  Recomputer(const ReplayPlan& plan, bool with_noise);

  // From the trace if it has these rows, or else computed.
  void hold(size_t index, RowRange rows, const Alteration& alteration = {});
  void release(size_t index) { held_.erase(index); }

  SpanValues compute_unseen(size_t index, RowRange rows, const Alteration& alteration = {}) const;
  // What the rows of `actual` should be.
  Replayed replay(size_t index, const Matrix& actual, const Alteration& alteration = {}) const;

  reference::Compute compute;

 private:
  using Held = std::shared_ptr<const SpanValues>;

  template <typename Use>
  auto with_op(size_t index, RowRange rows, const Alteration& alteration, const Use& use) const;

  const ReplayPlan& plan_;
  bool with_noise_;
  std::map<size_t, Held> held_;  // by node
};

}  // namespace lockstep
