#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

// Floats of 16 bits and fewer.
namespace lockstep::reference {

// The largest that is not above |x|.
inline double power_of_two_in(double x) {
  return std::bit_cast<double>(std::bit_cast<uint64_t>(x) & 0x7FF0'0000'0000'0000);
}

struct SmallFloat {
  int exponent_bits;
  int fraction_bits;
  double smallest_normal;
  double largest;

  // Between the two values that lie around x.
  double spacing_at(double x) const {
    return std::max(power_of_two_in(x), smallest_normal) * (1.0 / (1 << fraction_bits));
  }

  // Ties go to even. The result may be past the largest value.
  double nearest(double x) const {
    // Beside so large a number, an f64 has just this spacing.
    const double large = std::min(spacing_at(x) * 0x1p52, 0x1p1000);
    return std::copysign(std::abs(x) + large - large, x);
  }

  double nearest_or_largest(double x) const { return std::clamp(nearest(x), -largest, largest); }
  double nearest_or_infinite(double x) const {
    return std::abs(nearest(x)) > largest ? x * INFINITY : nearest(x);
  }

  // NaN for the codes past the largest value.
  double value_of(unsigned code) const {
    const unsigned fraction = code & ((1U << fraction_bits) - 1);
    const auto exponent = static_cast<int>(code >> fraction_bits & ((1U << exponent_bits) - 1));
    const double size = std::ldexp(fraction + (exponent > 0 ? 1U << fraction_bits : 0),
                                   std::max(exponent, 1) - 1 - fraction_bits) *
                        smallest_normal;
    if (size > largest) return NAN;
    return (code >> (exponent_bits + fraction_bits) & 1) != 0 ? -size : size;
  }
};

inline constexpr SmallFloat half_float{5, 10, 0x1p-14, 65504};
inline constexpr SmallFloat brain_float{8, 7, 0x1p-126, 0x1.FEp127};
inline constexpr SmallFloat e5m2{5, 2, 0x1p-14, 57344};
inline constexpr SmallFloat e4m3{4, 3, 0x1p-6, 448};
inline constexpr SmallFloat e2m1{2, 1, 1, 6};

// The scale of the MX formats, which is nothing but an exponent.
inline double e8m0_value(unsigned code) { return std::ldexp(1, static_cast<int>(code) - 127); }

}  // namespace lockstep::reference
