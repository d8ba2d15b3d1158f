#pragma once

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>

// Compiles a plain loop for wider vectors too. The choice among them needs glibc's loader.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define LOCKSTEP_FOR_EACH_CPU [[gnu::target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")]]
#else
#define LOCKSTEP_FOR_EACH_CPU
#endif

namespace lockstep {

// Passes over a NaN. It is always inlined, and so gets its caller's vectors.
[[gnu::always_inline]] inline double highest_of(const double* values, size_t count) {
  double highest = -HUGE_VAL;
#ifdef _OPENMP
#pragma omp simd reduction(max : highest)
#endif
  for (size_t i = 0; i < count; ++i) {
    const double value = values[i];
    highest = value > highest ? value : highest;
  }
  return highest;
}

// exp(x) to within a few units in the last place, in a form that a compiler can vectorise. It gives
// 0 below -700, and is not meant for more than 700.
inline double dense_exp(double x) {
  // x = n ln 2 + r. Adding 1.5 * 2^52 rounds to a whole number, which lands in the low bits.
  const double shifted = x * 0x1.71547652b82fep0 + 0x1.8p52;
  const double n = shifted - 0x1.8p52;
  const double r = x - n * 0x1.62e42feep-1 - n * 0x1.a39ef35793c76p-33;
  double series = 0;
  double factorial = 479001600;
#pragma GCC unroll 13
  for (int power = 12; power >= 0; --power) {
    series = series * r + 1 / factorial;
    factorial /= power > 0 ? power : 1;
  }
  const double result =
      series * std::bit_cast<double>((std::bit_cast<uint64_t>(shifted) + 1023) << 52);
  return x < -700 ? 0 : result;
}

}  // namespace lockstep
