#pragma once

#include <filesystem>

#include "reference/tensor/matrix.hpp"

namespace lockstep {

// Writes a copy of a GGUF file or a Hugging Face folder that has only the layers `kept` of its
// `layers`, numbered from 0. Returns its path, which is in `folder`.
std::filesystem::path write_cut(const std::filesystem::path& model, size_t layers, RowRange kept,
                                const std::filesystem::path& folder);

}  // namespace lockstep
