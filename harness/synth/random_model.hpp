#pragma once

#include <filesystem>
#include <ostream>
#include <span>

#include "engine/model/tensors.hpp"
#include "engine/model/weight.hpp"

namespace lockstep {

// A seeded random model. The same recipe gives the same values in either format, on any machine.
struct ModelRecipe {
  ModelConfig config;
  WeightType type = WeightType::F32;
  uint64_t seed = 0;
  size_t threads = 1;

  std::vector<TensorSpec> stored_tensors() const;
  // As in converted models, GGUF keeps vectors in f32, and rows that do not fill blocks in f16.
  WeightType type_of(const TensorSpec& spec, ModelFormat format) const;
  size_t bytes_of(const TensorSpec& spec, ModelFormat format) const;
  void write_values(std::ostream& out, const TensorSpec& spec, ModelFormat format) const;
};

struct ModelShape {
  std::string_view name;
  ModelConfig config;
};

// The first is that of the built-in model.
const std::vector<ModelShape>& model_shapes();

void write_gguf(const ModelRecipe& recipe, const std::filesystem::path& file);
void write_hf_folder(const ModelRecipe& recipe, const std::filesystem::path& folder, size_t shards);

}  // namespace lockstep
