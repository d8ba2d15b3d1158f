#include "engine/rope.hpp"

#include <cmath>

namespace lockstep::engine {

std::vector<double> rope_frequencies(const ModelConfig& config) {
  std::vector<double> frequencies(config.head_dim / 2);
  const double decay =
      std::log(double{config.rope_theta}) / static_cast<double>(frequencies.size());
  for (size_t pair = 0; pair < frequencies.size(); ++pair) {
    frequencies[pair] = std::exp(-decay * static_cast<double>(pair));
  }
  return frequencies;
}

}  // namespace lockstep::engine
