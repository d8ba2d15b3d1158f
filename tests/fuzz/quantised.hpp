#pragma once

#include <string>
#include <vector>

// The readers of quantised formats. The bytes are JSON: a quantization_config, and the type and
// shape of each tensor.
namespace lockstep::fuzz {

void use_quantised(std::string_view bytes);
std::vector<std::string> quantised_checkpoints();

}  // namespace lockstep::fuzz
