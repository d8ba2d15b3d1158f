#include "reference/codecs/cache_rounding.hpp"

#include <algorithm>
#include <cmath>

#include "reference/codecs/small_floats.hpp"

namespace lockstep::reference {
namespace {

double nearest_f16(double x) { return half_float.nearest_or_infinite(x); }
double nearest_bf16(double x) { return brain_float.nearest_or_infinite(x); }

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
