#pragma once

#include <filesystem>

#include "model/tensor_store.hpp"

namespace lockstep {

// The tensors of a Hugging Face folder: model.safetensors, or the shards that its index lists.
TensorStore read_safetensors_folder(const std::filesystem::path& folder);
TensorStore read_safetensors_file(const std::filesystem::path& file);

}  // namespace lockstep
