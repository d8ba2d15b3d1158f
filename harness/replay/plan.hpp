#pragma once

#include "harness/numerics/numerics.hpp"
#include "harness/replay/past.hpp"
#include "harness/trace/aligned.hpp"
#include "harness/trace/filter.hpp"
#include "reference/graph/graph.hpp"

namespace lockstep {

struct ReplayOptions {
  SiteFilter filter;
  RowSet rows;  // of the main stream, to judge
  Numerics numerics;
  reference::Compute compute;
  bool measures_power = false;
};

// A trace laid over a graph: which sites it gives, and which must be computed.
class ReplayPlan {
 public:
  // Throws if a site of the trace does not fit the graph.
  ReplayPlan(const AlignedTrace& aligned, reference::Graph of_model, const ReplayOptions& how);

  const AlignedTrace& trace;
  const ReplayOptions& options;
  const reference::Graph graph;
  const size_t noisy_runs;

  // The size of the graph if it has no such node.
  size_t index_of(Site site) const;
  const Timeline& timeline_of(size_t index) const {
    return trace->timeline_of(graph[index].stream);
  }
  RowShape shape_of(size_t index) const {
    return graph[index].type.row(timeline_of(index).longest());
  }
  Matrix read(size_t index, RowRange rows) const;
  // Only unrecorded rows have any noise.
  Ensemble read_span(size_t index, RowRange rows, bool with_noise) const;
  // Of one of a node's inputs, for these rows of the node.
  RowRange rows_read(size_t index, size_t input, RowRange rows) const;
  RowSet rows_to_judge(size_t index) const;
  RowSet trusted_rows(size_t index) const;
  // By node that the trace lacks, the rows of it that are needed to judge wanted(node) of each
  // node.
  std::vector<RowRange> rows_to_compute(const std::function<RowSet(size_t)>& wanted) const;

  // How many experts the engine chose for each row, if that is not as many as the model does.
  std::optional<size_t> miscount(size_t choice) const;
  // A recorded tensor that the graph lacks, or has in another width. A module that mixes tokens may
  // give a value for each block of them, and the graph was made for another length.
  bool passes_over(Site site) const;

  // A module that an engine has not recorded is no gap, as many engines have no such module.
  bool is_listed(size_t index) const;
  // Whether a later site reads rows of this one that the trace lacks.
  bool is_computed(size_t index) const { return computed_[index]; }
  bool has_computed_input(size_t index) const;
  // Whether the span that ends in it has an attention or scan, and those of more than one layer.
  bool mixes_tokens(size_t index) const { return !mixing_layers_[index].empty(); }
  bool crosses_layers(size_t index) const { return mixing_layers_[index].size() > 1; }
  // Whether it is a choice that the trace lacks and that can be tried row by row, or is computed
  // from one.
  bool follows_open_choice(size_t index) const { return follows_open_choice_[index]; }
  // An op that the reference lacks, if the node is that op or is computed from it. Else empty.
  std::string_view unknown_op_behind(size_t index) const { return unknown_ops_[index]; }
  // The latest recorded site that a computed input goes back to. None if no site on the way to the
  // node is missing.
  std::optional<Site> span_start(size_t index) const;

 private:
  void plan_spans();
  void find_open_choices();
  void recompute_past();
  void require_fit(Site site, const StoredSite& stored);
  RowSet usable_rows(size_t index) const;

  RowSet embedded_;
  RowSet unrecorded_;
  Past past_;
  std::map<size_t, size_t> miscounts_;
  std::set<size_t> of_other_width_;
  std::vector<bool> computed_;
  std::vector<std::set<std::pair<std::string_view, int>>>
      mixing_layers_;  // the first two, with their streams
  std::vector<bool> skips_a_site_;
  std::vector<bool> follows_open_choice_;
  std::vector<std::string_view> unknown_ops_;
  std::map<Site, size_t> indices_;
  // By computed node: the latest recorded node that it goes back to, or none for the token ids.
  std::vector<std::optional<size_t>> starts_;
};

}  // namespace lockstep
