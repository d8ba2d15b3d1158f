#pragma once

#include <filesystem>

#include "engine/model/config.hpp"

namespace lockstep {

// A config.json as transformers 4 or 5 writes it.
ModelConfig read_hf_config(const std::filesystem::path& file);

}  // namespace lockstep
