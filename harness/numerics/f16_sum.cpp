#include "harness/numerics/f16_sum.hpp"

#include "harness/numerics/op_noise.hpp"
#include "reference/codecs/small_floats.hpp"

namespace lockstep {

// Flash attention adds up each column of V key by key in f16, and rescales the sum at each new
// highest score. Three errors come of that: each addition's rounding, which is at most its addend;
// the drift where addends of one sign are all rounded the same way; and addends below half the
// sum's spacing, which are lost whole. Threads divide the keys, so the worst running total of
// those counts.
double f16_sum_variance(std::span<const size_t> keys, std::span<const double> probabilities,
                        std::span<const double> times_seen, std::span<const double> v) {
  using namespace noise;
  double sum = 0;
  double highest = 0;
  double variance = 0;
  double one_way = 0;
  double swamped = 0;
  double most_swamped = 0;
  for (const size_t key : keys) {
    const double p = probabilities[key] / times_seen[key];
    if (p == 0) continue;
    if (p > highest) variance += square(f16_roundoff * sum);
    highest = std::max(highest, p);
    const double addend = p * v[key];
    const bool is_swamped =
        std::abs(addend) < f16_roundoff * highest * reference::power_of_two_in(sum / highest);
    (is_swamped ? swamped : sum) += addend;
    most_swamped = std::max(most_swamped, std::abs(swamped));
    const double error =
        std::min(std::abs(addend), std::max(f16_roundoff * std::abs(sum), f16_underflow * highest));
    variance += square(error);
    one_way += is_swamped ? 0 : std::copysign(error, addend);
  }
  return variance + square(one_way / 3) + square(most_swamped / 2);
}

}  // namespace lockstep
