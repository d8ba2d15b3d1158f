#pragma once

#include <filesystem>

#include "model/config.hpp"

namespace lockstep {

// A config.json as transformers 4 or 5 writes it.
ModelConfig read_hf_config(const std::filesystem::path& file);

// Of the text of a config.json, as JSON: the settings that may change the arithmetic.
std::string arithmetic_settings(std::string_view config);

}  // namespace lockstep
