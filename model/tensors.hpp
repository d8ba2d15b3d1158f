#pragma once

#include <compare>
#include <string>
#include <vector>

#include "model/config.hpp"
#include "model/site.hpp"

namespace lockstep {

enum class ModelFormat { Gguf, HuggingFace };

enum class Role {
  Embedding,
  AttnNorm,
  Q,
  K,
  V,
  QNorm,
  KNorm,
  O,
  AttnPostNorm,
  FfnNorm,
  Gate,
  Up,
  Down,
  FfnPostNorm,
  FinalNorm,
  Output,
};

struct TensorId {
  Role role = Role::Embedding;
  int layer = no_layer;
  bool bias = false;  // of the projection, in place of its matrix

  auto operator<=>(const TensorId&) const = default;
};

struct TensorSpec {
  TensorId id;
  std::string gguf_name;
  std::string hf_name;
  std::vector<size_t> shape;  // {length} or {out, in}
  // A fused tensor holds several of these, one after another along its first axis.
  size_t first = 0;
  size_t stored_extent = shape.front();

  std::vector<size_t> stored_shape() const {
    std::vector<size_t> stored = shape;
    stored.front() = stored_extent;
    return stored;
  }
  bool is_gain() const { return shape.size() == 1 && !id.bias; }
  const std::string& name(ModelFormat format) const {
    return format == ModelFormat::Gguf ? gguf_name : hf_name;
  }
  size_t rows() const { return shape.size() == 2 ? shape[0] : 1; }
  size_t cols() const { return shape.back(); }
  bool follows_qk_order() const { return id.role == Role::Q || id.role == Role::K; }
};

// Every tensor that the model computes with, in graph order. A tied output is listed too.
std::vector<TensorSpec> tensor_specs(const ModelConfig& config);

// The Q/K row order in which a format stores this model.
QkOrder stored_qk_order(const ModelConfig& config, ModelFormat format);

// Where a tensor stored in `order` keeps output `index` of the Hugging Face layout: a row of a
// matrix, or an element of a bias.
size_t stored_index(const TensorSpec& spec, const ModelConfig& config, QkOrder order, size_t index);

}  // namespace lockstep
