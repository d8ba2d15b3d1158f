#pragma once

#include <span>

#include "reference/tensor/tensor_type.hpp"
#include "reports/verdict.hpp"

namespace lockstep {

// Tells a finding by the axes of its tensor, in place of rows, heads and columns.
void place_by_axes(const reference::TensorType& type, std::span<const double> lane_ratios,
                   reports::Finding& finding);

// The worst ratio in each stretch of `lane` values, which may be off by `factor` times their
// limits.
std::vector<double> ratios_by_lane(std::span<const double> expected, std::span<const double> actual,
                                   std::span<const double> limits, size_t lane, double factor);

}  // namespace lockstep
