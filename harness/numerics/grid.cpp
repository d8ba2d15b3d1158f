#include "harness/numerics/grid.hpp"

#include <algorithm>
#include <cmath>

#include "model/precision.hpp"
#include "reference/codecs/cache_rounding.hpp"

namespace lockstep {
namespace {

// Of a block's largest value: what an f32 division, or a rotation before it, may be off by.
constexpr double tie_margin = 0x1p-20;

double rounded(Precision type, double value) { return round_to(type, static_cast<float>(value)); }

double nearest_fp8(double value) {
  if (value == 0 || !std::isfinite(value)) return value;
  const int spacing = std::ilogb(value) - 3;
  return std::ldexp(std::nearbyint(std::ldexp(value, -spacing)), spacing);
}

size_t block_of(Grid grid) {
  if (grid == Grid::Q8_K) return 256;
  return grid == Grid::Int8By64 ? 64 : 32;
}

bool has_f16_scale(Grid grid) { return grid == Grid::Q8_0 || grid == Grid::Q4_0; }

void mark_ties(Grid grid, std::span<const double> block, double largest, std::span<double> ties) {
  const double step = largest / (grid == Grid::Q4_0 ? 8 : 127);
  const double scale_gap = has_f16_scale(grid)
                               ? rounded(Precision::F16, step * (1 + tie_margin)) -
                                     rounded(Precision::F16, step * (1 - tie_margin))
                               : 0;
  for (size_t i = 0; i < block.size(); ++i) {
    const double level = std::abs(block[i]) / step;
    const bool tied = std::abs(level - std::floor(level) - 0.5) * step < tie_margin * largest;
    ties[i] = (tied ? step : 0) + scale_gap * level;
  }
}

void round_block(Grid grid, std::span<double> block, std::span<double> ties) {
  double largest = 0;
  for (const double value : block) largest = std::max(largest, std::abs(value));
  const float step = static_cast<float>(largest) / 127;
  if (!ties.empty() && std::isnormal(step)) mark_ties(grid, block, largest, ties);
  if (has_f16_scale(grid))
    return reference::round_as_cached(grid == Grid::Q4_0 ? WeightType::Q4_0 : WeightType::Q8_0,
                                      block);
  if (!std::isnormal(step)) return;
  for (double& value : block) value = step * std::round(value / step);
}

}  // namespace

Grid grid_of(WeightType type) {
  switch (type) {
    case WeightType::F16: return Grid::F16;
    case WeightType::BF16: return Grid::Bf16;
    case WeightType::Q8_0: return Grid::Q8_0;
    case WeightType::Q4_0: return Grid::Q4_0;
    default: return Grid::Exact;
  }
}

void round_to_grid(Grid grid, std::span<double> values, std::span<double> ties) {
  const auto round_each = [&](Precision type) {
    constexpr double margin = 0x1p-22;  // of a value that an f32 factor has scaled
    for (size_t i = 0; i < ties.size(); ++i)
      ties[i] = std::abs(rounded(type, values[i] * (1 + margin)) -
                         rounded(type, values[i] * (1 - margin)));
    for (double& value : values) value = rounded(type, value);
  };
  switch (grid) {
    case Grid::Exact: return;
    case Grid::Tf32: return round_each(Precision::Tf32);
    case Grid::F16: return round_each(Precision::F16);
    case Grid::Bf16: return round_each(Precision::Bf16);
    case Grid::Fp8: std::ranges::transform(values, values.begin(), nearest_fp8); return;
    default: break;
  }
  const size_t size = block_of(grid);
  for (size_t start = 0; start + size <= values.size(); start += size) {
    round_block(grid, values.subspan(start, size), ties.empty() ? ties : ties.subspan(start, size));
  }
}

}  // namespace lockstep
