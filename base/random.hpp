#pragma once

#include <cstdint>
#include <initializer_list>

namespace lockstep {

// SplitMix64. The standard distributions differ between libraries, and a seed must give the same
// model everywhere.
class Random {
 public:
  Random(std::initializer_list<uint64_t> seeds) {
    for (const uint64_t seed : seeds) state_ = bits() ^ seed;
  }

  uint64_t bits() {
    uint64_t z = state_ += 0x9E3779B97F4A7C15;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
    z = (z ^ z >> 27) * 0x94D049BB133111EB;
    return z ^ z >> 31;
  }

  // From -1 to 1.
  double uniform() { return static_cast<double>(bits() >> 11) * 0x1p-52 - 1; }

  // Mean 0 and variance 1, nearly normal: the sum of four uniform numbers.
  float normal() {
    const uint64_t z = bits();
    const auto sum =
        static_cast<int>((z & 0xFFFF) + (z >> 16 & 0xFFFF) + (z >> 32 & 0xFFFF) + (z >> 48));
    return static_cast<float>(sum - 2 * 0xFFFF) * (1.7320508F / 0x10000);
  }

 private:
  uint64_t state_ = 0;
};

}  // namespace lockstep
