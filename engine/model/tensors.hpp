#pragma once

#include <compare>
#include <string>
#include <vector>

#include "engine/model/config.hpp"
#include "engine/model/site.hpp"

namespace lockstep {

enum class ModelFormat { Gguf, HuggingFace };

enum class Role { Embedding, AttnNorm, Q, K, V, O, FfnNorm, Gate, Up, Down, FinalNorm, Output };

struct TensorId {
  Role role = Role::Embedding;
  int layer = no_layer;

  auto operator<=>(const TensorId&) const = default;
};

struct TensorSpec {
  TensorId id;
  std::string gguf_name;
  std::string hf_name;
  std::vector<size_t> shape;  // {length} or {out, in}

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

// The row of a tensor stored in `order` that holds row `row` of the Hugging Face layout.
size_t stored_row(const TensorSpec& spec, const ModelConfig& config, QkOrder order, size_t row);

}  // namespace lockstep
