#pragma once

#include <span>

#include "model/weight.hpp"

namespace lockstep {

// The sets of values to which engines round what goes into a product or a cache.
enum class Grid {
  Exact,
  Tf32,
  F16,
  Bf16,
  Fp8,       // E4M3's significand, with a scale that keeps it in range
  Q8_0,      // ggml's: 32 values and an f16 scale
  Q8_K,      // 256 values and an f32 scale
  Int8By32,  // an f32 scale for each 32
  Int8By64,
  Q4_0,
};

// That of a cache of this type.
Grid grid_of(WeightType type);

// Values past the last whole block stay as they are.
// An engine's last rounding errors decide on which side a tie falls, so `ties`, unless it is empty,
// gets how far each value may be from where another correct engine puts it.
void round_to_grid(Grid grid, std::span<double> values, std::span<double> ties = {});

}  // namespace lockstep
