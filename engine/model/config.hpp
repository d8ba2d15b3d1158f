#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace lockstep {

using Token = int32_t;

inline constexpr size_t most_layers = size_t{1} << 12;

// Which rows of a head's Q and K weights RoPE rotates together: (2i, 2i + 1) or (i, i + n/2).
enum class QkOrder { Interleaved, Halves };

std::string_view name_of(QkOrder order);
QkOrder parse_qk_order(std::string_view name);

// Where column `index` of a head in halves order sits when the head is interleaved.
constexpr size_t interleaved_index(size_t index, size_t head_dim) {
  return index < head_dim / 2 ? 2 * index : 2 * (index - head_dim / 2) + 1;
}

enum class Activation { Silu, Gelu, GeluTanh };

std::string_view name_of(Activation activation);
// Takes the names of transformers' hidden_act.
Activation parse_activation(std::string_view name);

// A model's shapes and arithmetic settings. Real settings are floats, as GGUF stores them, so that
// both forms of one model give equal configurations.
struct ModelConfig {
  std::string family = "llama";
  size_t layers = 0;
  size_t hidden = 0;
  size_t ffn = 0;
  size_t heads = 0;
  size_t kv_heads = 0;
  size_t head_dim = 0;
  size_t vocab = 0;
  size_t context = 0;  // 0 when the model declares none
  float norm_eps = 1e-5F;
  float rope_theta = 10000;
  Activation activation = Activation::Silu;
  bool tied_output = false;

  size_t q_width() const { return heads * head_dim; }
  size_t kv_width() const { return kv_heads * head_dim; }

  // Throws if the settings are impossible or past the limits in docs/models.md.
  void validate() const;
};

}  // namespace lockstep
