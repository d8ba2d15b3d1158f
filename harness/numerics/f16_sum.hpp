#pragma once

#include <span>

namespace lockstep {

// A SumVariance, for a kernel that adds up each column of V key by key in f16.
double f16_sum_variance(std::span<const size_t> keys, std::span<const double> probabilities,
                        std::span<const double> times_seen, std::span<const double> v);

}  // namespace lockstep
