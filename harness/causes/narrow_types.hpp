#pragma once

#include "harness/numerics/grid.hpp"
#include "model/precision.hpp"
#include "reference/tensor/matrix.hpp"

// What too narrow a type does to values. Hypotheses use these, and so does planting.
namespace lockstep {

struct NarrowType {
  std::string_view name;
  Grid grid;
  double roundoff;  // 0 for blocks

  Matrix round(Matrix values, Matrix* ties = nullptr) const {
    for (size_t row = values.rows.begin; row < values.rows.end; ++row)
      round_to_grid(grid, values[row], ties != nullptr ? (*ties)[row] : std::span<double>());
    return values;
  }
};

inline constexpr auto narrow_types = std::to_array<NarrowType>({{"f16", Grid::F16, 0x1p-11},
                                                                {"bf16", Grid::Bf16, 0x1p-8},
                                                                {"fp8", Grid::Fp8, 0x1p-4},
                                                                {"tf32", Grid::Tf32, 0x1p-11},
                                                                {"q8_0", Grid::Q8_0, 0},
                                                                {"q8_k", Grid::Q8_K, 0},
                                                                {"q4_0", Grid::Q4_0, 0}});

inline constexpr double f16_overflow = 65520;  // the least that rounds to infinity

inline void overflow_result(Matrix& values, double beyond) {
  for (double& value : values.values) {
    if (std::abs(value) >= f16_overflow) value = std::copysign(beyond, value);
  }
}

// Dividing by an infinite norm leaves zeros.
inline void overflow_squares(const Matrix& input, size_t width, bool summed, Matrix& out) {
  for (size_t row = out.rows.begin; row < out.rows.end; ++row) {
    for (size_t start = 0; start < out.cols; start += width) {
      double held = 0;
      for (const double x : input[row].subspan(start, width))
        held = summed ? held + x * x : std::max(held, x * x);
      if (held >= f16_overflow) std::ranges::fill(out[row].subspan(start, width), 0);
    }
  }
}

// What is left of a head whose scores go through exp() as they are: all of it (1), nothing (0) if
// only their sum overflows, or NaN.
inline double surviving_share(std::span<const double> scores, Precision type) {
  float total = 0;
  for (const double score : scores) {
    const float term = round_to(type, std::exp(static_cast<float>(score)));
    if (std::isinf(term)) return NAN;
    total += term;
  }
  if (total == 0) return NAN;
  return std::isinf(round_to(type, total)) ? 0 : 1;
}

}  // namespace lockstep
