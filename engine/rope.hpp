#pragma once

#include <vector>

#include "model/config.hpp"

namespace lockstep::engine {

struct Rotation {
  std::vector<double> frequencies;  // how far each pair turns from one position to the next
  float magnitude = 1;
};

Rotation make_rotation(const RopeConfig& rope, size_t pairs);

}  // namespace lockstep::engine
