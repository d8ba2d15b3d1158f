#include "engine/rope.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace lockstep::engine {
namespace {

double share_between(double value, double from, double to) {
  return std::clamp((value - from) / (to - from), 0.0, 1.0);
}

// From 0 for a pair that keeps its frequency to 1 for one that is slowed by the whole factor.
// Frequencies fall by exp(-decay) from each pair to the next.
double slowed_share(const RopeConfig& rope, double pair, double pairs, double decay) {
  const double first_turns = static_cast<double>(rope.original_context) / (2 * std::numbers::pi);
  if (rope.scaling == RopeScaling::Llama3) {
    return share_between(first_turns * std::exp(-decay * pair), rope.fast_turns, rope.slow_turns);
  }
  if (rope.scaling != RopeScaling::Yarn) return 1;
  double from = std::log(first_turns / rope.fast_turns) / decay;
  double to = std::log(first_turns / rope.slow_turns) / decay;
  from = std::max(rope.truncates ? std::floor(from) : from, 0.0);
  to = std::min(rope.truncates ? std::ceil(to) : to, 2 * pairs - 1);
  return share_between(pair, from, to == from ? to + 0.001 : to);
}

}  // namespace

Rotation make_rotation(const RopeConfig& rope, size_t pairs) {
  Rotation rotation{std::vector<double>(pairs), rope.magnitude};
  const double decay = std::log(double{rope.theta}) / static_cast<double>(pairs);
  for (size_t pair = 0; pair < pairs; ++pair) {
    const auto index = static_cast<double>(pair);
    const double slowed = slowed_share(rope, index, static_cast<double>(pairs), decay);
    const double speed = rope.divisors.empty() ? std::lerp(1.0, 1.0 / rope.factor, slowed)
                                               : 1.0 / rope.divisors[pair];
    rotation.frequencies[pair] = speed * std::exp(-decay * index);
  }
  return rotation;
}

}  // namespace lockstep::engine
