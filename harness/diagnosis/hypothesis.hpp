#pragma once

#include "harness/changes/change.hpp"

namespace lockstep {

// One change, made to one op or alike to several.
struct Hypothesis {
  Change change;                  // to the last of them; its guess holds for all
  std::map<size_t, Suppose> ops;  // by node
  const Generator* generator = nullptr;
  // If this is not empty, other rows of those ops stay right. Later rows may read both kinds.
  std::vector<bool> only_in_rows = {};

  const Fault& fault() const { return *change.fault; }
  bool is_fitted() const { return !change.starts.empty(); }
};

using Hypotheses = std::vector<Hypothesis>;

// In a span, one wrong line of code may have changed all the ops that can have the change, or those
// of one kind in every layer, or just one. `singles` are in graph order.
Hypotheses with_joint_ones(const Hypotheses& singles, const reference::Graph& graph);

inline constexpr std::string_view unnamed_job = "unnamed";

// What nodes that do the same job in different layers share.
std::string_view job_of(const reference::Node& node);

}  // namespace lockstep
