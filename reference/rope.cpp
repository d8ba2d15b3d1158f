#include "reference/rope.hpp"

#include <cmath>

namespace lockstep::reference {

std::vector<double> rope_frequencies(const ModelConfig& config) {
  const auto size = static_cast<double>(config.head_dim);
  std::vector<double> frequencies;
  for (size_t pair = 0; pair < config.head_dim / 2; ++pair) {
    frequencies.push_back(
        std::pow(double{config.rope_theta}, -2 * static_cast<double>(pair) / size));
  }
  return frequencies;
}

}  // namespace lockstep::reference
