#pragma once

#include <filesystem>
#include <ostream>
#include <span>

#include "model/tensors.hpp"
#include "model/weight.hpp"

namespace lockstep {

// One tensor of a file. A fused one has several parts.
struct FileTensor {
  std::string name;
  std::vector<size_t> shape;
  WeightType type;
  std::vector<TensorSpec> parts;

  size_t values() const { return shape.size() == 2 ? shape[0] * shape[1] : shape[0]; }
  size_t bytes() const { return bytes_for(type, values()); }
};

// A seeded random model. The same recipe gives the same values in either format, on any machine.
struct ModelRecipe {
  ModelConfig config;
  WeightType type = WeightType::F32;
  uint64_t seed = 0;
  size_t threads = 1;
  float embed_spread = 0.1F;
  float qk_spread = 1.3F;

  // As in converted models, GGUF keeps vectors in f32, and rows that do not fill blocks in f16.
  std::vector<FileTensor> file_tensors(ModelFormat format) const;
  void write_values(std::ostream& out, const FileTensor& tensor, ModelFormat format) const;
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
