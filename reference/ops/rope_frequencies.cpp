#include "reference/ops/rope_frequencies.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace lockstep::reference {
namespace {

using std::numbers::pi;

// Short wavelengths stay, long ones are stretched by the factor, and those between are blended.
double llama3(const RopeConfig& rope, double frequency) {
  const double turns = static_cast<double>(rope.original_context) * frequency / (2 * pi);
  if (turns > rope.fast_turns) return frequency;
  if (turns < rope.slow_turns) return frequency / rope.factor;
  const double smooth = (turns - rope.slow_turns) / (double{rope.fast_turns} - rope.slow_turns);
  return smooth * frequency + (1 - smooth) * frequency / rope.factor;
}

// The same idea, with a blend that is linear in the pair's index.
double yarn(const RopeConfig& rope, double frequency, double pair, double size) {
  const auto pair_that_turns = [&](double turns) {
    return size * std::log(static_cast<double>(rope.original_context) / (2 * pi * turns)) /
           (2 * std::log(double{rope.theta}));
  };
  double low = pair_that_turns(rope.fast_turns);
  double high = pair_that_turns(rope.slow_turns);
  if (rope.truncates) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, size - 1);
  const double ramp = std::clamp((pair - low) / (high == low ? 0.001 : high - low), 0.0, 1.0);
  return (1 - ramp) * frequency + ramp * frequency / rope.factor;
}

double frequency_of(const RopeConfig& rope, size_t index, double size) {
  const auto pair = static_cast<double>(index);
  const double frequency = std::pow(double{rope.theta}, -2 * pair / size);
  if (!rope.divisors.empty()) return frequency / rope.divisors[index];
  switch (rope.scaling) {
    case RopeScaling::None: return frequency;
    case RopeScaling::Linear: return frequency / rope.factor;
    case RopeScaling::Llama3: return llama3(rope, frequency);
    case RopeScaling::Yarn: return yarn(rope, frequency, pair, size);
  }
  return NAN;
}

}  // namespace

std::vector<double> rope_frequencies(const RopeConfig& rope, size_t rotated) {
  std::vector<double> frequencies(rotated / 2);
  for (size_t pair = 0; pair < frequencies.size(); ++pair)
    frequencies[pair] = frequency_of(rope, pair, static_cast<double>(rotated));
  return frequencies;
}

}  // namespace lockstep::reference
