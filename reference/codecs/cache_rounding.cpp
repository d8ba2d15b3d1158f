#include "reference/codecs/cache_rounding.hpp"

#include <algorithm>
#include <cmath>

namespace lockstep::reference {
namespace {

// To the nearest number with a significand of `bits` and a spacing of at least 2^finest; ties to
// even.
double nearest(double x, int bits, int finest, double largest) {
  if (x == 0 || !std::isfinite(x)) return x;
  const int spacing = std::max(std::ilogb(x) + 1 - bits, finest);
  const double rounded = std::ldexp(std::nearbyint(std::ldexp(x, -spacing)), spacing);
  return std::abs(rounded) > largest ? x * INFINITY : rounded;
}

double nearest_f16(double x) { return nearest(x, 11, -24, 65504); }
double nearest_bf16(double x) { return nearest(x, 8, -133, 0x1.FEp127); }

// Which side of a tie a value falls on is decided in f32, so this is f32 too.
void round_block(WeightType type, std::span<double> block) {
  const auto extreme =
      static_cast<float>(std::ranges::max(block, {}, [](double x) { return std::abs(x); }));
  const float scale = type == WeightType::Q8_0 ? std::abs(extreme) / 127 : extreme / -8;
  const double stored_scale = nearest_f16(scale);
  const float inverse = std::isnormal(scale) ? 1 / scale : 0;
  for (double& value : block) {
    const float steps = static_cast<float>(value) * inverse;
    const float level = type == WeightType::Q8_0 ? std::round(steps)
                                                 : std::min(std::floor(steps + 8.5F), 15.0F) - 8;
    value = stored_scale * level;
  }
}

}  // namespace

void round_as_cached(WeightType type, std::span<double> values) {
  if (type == WeightType::F16) std::ranges::transform(values, values.begin(), nearest_f16);
  if (type == WeightType::BF16) std::ranges::transform(values, values.begin(), nearest_bf16);
  if (type != WeightType::Q8_0 && type != WeightType::Q4_0) return;
  for (size_t start = 0; start < values.size(); start += 32)
    round_block(type, values.subspan(start, 32));
}

}  // namespace lockstep::reference
