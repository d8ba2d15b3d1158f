#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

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

enum class RopeScaling { None, Linear, Llama3, Yarn };

std::string_view name_of(RopeScaling scaling);
RopeScaling parse_rope_scaling(std::string_view name);

struct RopeConfig {
  float theta = 10000;
  RopeScaling scaling = RopeScaling::None;
  float factor = 1;
  size_t original_context = 0;  // llama3 and YaRN
  // A pair that turns more often than `fast_turns` in the original context keeps its frequency, and
  // one that turns less often than `slow_turns` is slowed by the whole factor.
  float slow_turns = 1;
  float fast_turns = 32;
  bool truncates = true;  // YaRN rounds the range of blended pairs outwards
  float magnitude = 1;    // multiplies the rotated values
  // GGUF stores llama3 scaling as a divisor for each pair. They take the place of the formula.
  std::vector<float> divisors = {};
};

// YaRN's magnitude when a model states none.
double yarn_magnitude(double factor, double weight = 1);

// How a file holds the weights. It does not change what the model computes.
struct Storage {
  bool fused_qkv = false;
  bool fused_gate_up = false;
  float gain_offset = 0;  // is added to a stored norm gain
};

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
  Activation activation = Activation::Silu;
  bool tied_output = false;

  RopeConfig rope = {};
  std::optional<RopeConfig> window_rope = {};  // for windowed layers, if they have their own
  size_t unrotated = 0;  // how many of a head's last columns RoPE leaves alone
  size_t window = 0;     // keys that a row sees, its own among them
  std::set<int> windowed_layers = {};

  bool qkv_bias = false;
  bool o_bias = false;
  bool ffn_bias = false;
  bool qk_norm = false;
  bool post_norms = false;
  bool scales_embedding = false;          // by the root of the hidden size
  std::optional<float> score_scale = {};  // if it is not 1 / sqrt(head_dim)
  float score_cap = 0;                    // 0 is no soft cap
  float logit_cap = 0;

  Storage storage = {};

  size_t q_width() const { return heads * head_dim; }
  size_t kv_width() const { return kv_heads * head_dim; }
  size_t rotated() const { return head_dim - unrotated; }
  // 0 for a layer that sees every key.
  size_t window_of(int layer) const { return windowed_layers.contains(layer) ? window : 0; }

  // Gives all layers but every `period`th a window of `size`; with period 0, all of them.
  void set_window(size_t size, size_t period);
  void set_rotated(size_t columns);
  void set_score_scale(double scale);

  // Throws if the settings are impossible or past the limits in docs/commands.md.
  void validate() const;
};

}  // namespace lockstep
