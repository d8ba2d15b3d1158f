#pragma once

#include <vector>

#include "model/config.hpp"

namespace lockstep::reference {

// Radians per position, for each rotated pair.
std::vector<double> rope_frequencies(const RopeConfig& rope, size_t rotated);

}  // namespace lockstep::reference
