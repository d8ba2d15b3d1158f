#pragma once

#include <vector>

#include "engine/model/config.hpp"

namespace lockstep::engine {

// The angle by which each pair turns from one position to the next.
std::vector<double> rope_frequencies(const ModelConfig& config);

}  // namespace lockstep::engine
