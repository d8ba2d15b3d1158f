#pragma once

#include "harness/numerics/numerics.hpp"
#include "harness/trace/trace.hpp"
#include "reference/graph/graph.hpp"

// How far a correct engine may drift from a golden trace. docs/ci.md gives the method.
namespace lockstep {

// The kinds of rounding that a golden has limits for, between commas, in the order of its columns.
std::string drift_class_names();

// For each site of `exact`, which holds every row: a limit for each row and class, on the length of
// the row's error.
std::map<Site, Matrix> predict_drift(const Trace& exact, const reference::Graph& graph,
                                     size_t threads);

// What each column of a golden's limits is multiplied by before they add in quadrature.
std::vector<double> drift_weights(const Trace& golden, const Numerics& numerics);

}  // namespace lockstep
