#pragma once

#include <filesystem>
#include <string>

namespace lockstep {

// A folder's quantization_config as JSON, with a quant_method in it, wherever the tool that made
// the folder keeps it. Empty if there is none.
std::string read_quantisation(const std::filesystem::path& folder);

}  // namespace lockstep
