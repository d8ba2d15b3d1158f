#include "model/config.hpp"

#include <array>
#include <cmath>

#include "base/named.hpp"

namespace lockstep {
namespace {

constexpr auto activations = std::to_array<Choice<Activation>>({
    {"silu", Activation::Silu},
    {"swish", Activation::Silu},
    {"gelu", Activation::Gelu},
    {"gelu_pytorch_tanh", Activation::GeluTanh},
    {"gelu_new", Activation::GeluTanh},
});

constexpr auto rope_scalings = std::to_array<Choice<RopeScaling>>({
    {"none", RopeScaling::None},
    {"default", RopeScaling::None},
    {"linear", RopeScaling::Linear},
    {"llama3", RopeScaling::Llama3},
    {"yarn", RopeScaling::Yarn},
});

void require_positive(std::string_view what, float value) {
  if (!std::isfinite(value) || value <= 0) throw Error("{} is {}; it must be above 0", what, value);
}

void validate_rope(const RopeConfig& rope, size_t pairs) {
  require_positive("the RoPE base", rope.theta);
  require_positive("the RoPE scaling factor", rope.factor);
  require_positive("the RoPE attention factor", rope.magnitude);
  for (const float divisor : rope.divisors) require_positive("a RoPE frequency factor", divisor);
  if (!rope.divisors.empty() && rope.divisors.size() != pairs) {
    throw Error("there are {} RoPE frequency factors for {} pairs", rope.divisors.size(), pairs);
  }
  if (rope.scaling != RopeScaling::Llama3 && rope.scaling != RopeScaling::Yarn) return;
  require_positive("the original context of RoPE scaling",
                   static_cast<float>(rope.original_context));
  require_positive("the lower bound of RoPE scaling", rope.slow_turns);
  require_positive("the gap between the bounds of RoPE scaling", rope.fast_turns - rope.slow_turns);
  require_positive("the RoPE base less 1", rope.theta - 1);
}

void require_size(std::string_view what, size_t value, size_t limit) {
  if (value == 0 || value > limit) throw Error("{} is {}; it must be 1 to {}", what, value, limit);
}

}  // namespace

std::string_view name_of(QkOrder order) {
  return order == QkOrder::Interleaved ? "interleaved" : "halves";
}

QkOrder parse_qk_order(std::string_view name) {
  for (const QkOrder order : {QkOrder::Interleaved, QkOrder::Halves}) {
    if (name == name_of(order)) return order;
  }
  throw Error("unknown Q/K order '{}'; use interleaved or halves", name);
}

std::string_view name_of(Activation activation) { return name_in(activations, activation); }

Activation parse_activation(std::string_view name) {
  return require_named(activations, name, "hidden_act").value;
}

std::string_view name_of(RopeScaling scaling) { return name_in(rope_scalings, scaling); }

RopeScaling parse_rope_scaling(std::string_view name) {
  return require_named(rope_scalings, name, "RoPE scaling").value;
}

double yarn_magnitude(double factor, double weight) {
  return factor <= 1 ? 1 : 1 + 0.1 * weight * std::log(factor);
}

void ModelConfig::set_window(size_t size, size_t period) {
  window = size;
  windowed_layers.clear();
  for (size_t layer = 0; size > 0 && layer < std::min(layers, most_layers); ++layer) {
    if (period == 0 || (layer + 1) % period != 0) windowed_layers.insert(static_cast<int>(layer));
  }
}

void ModelConfig::set_rotated(size_t columns) {
  if (columns > head_dim)
    throw Error("RoPE cannot rotate {} of a head's {} columns", columns, head_dim);
  unrotated = head_dim - columns;
}

void ModelConfig::set_score_scale(double scale) {
  const bool usual = std::abs(scale * std::sqrt(head_dim) - 1) < 1e-6;
  score_scale = usual ? std::nullopt : std::optional(static_cast<float>(scale));
}

void ModelConfig::validate() const {
  require_size("the number of layers", layers, most_layers);
  require_size("the hidden size", hidden, 1U << 20);
  require_size("the FFN size", ffn, 1U << 20);
  require_size("the number of heads", heads, 1U << 12);
  require_size("the number of KV heads", kv_heads, heads);
  require_size("the head size", head_dim, 1U << 12);
  require_size("the vocabulary size", vocab, 1U << 24);
  if (heads % kv_heads != 0) {
    throw Error("{} heads cannot be shared evenly among {} KV heads", heads, kv_heads);
  }
  if (rotated() == 0 || rotated() % 2 != 0) {
    throw Error("RoPE needs an even number of columns in a head, not {}", rotated());
  }
  if (!std::isfinite(norm_eps) || norm_eps < 0) throw Error("the norm epsilon is {}", norm_eps);
  validate_rope(rope, rotated() / 2);
  if (window_rope) validate_rope(*window_rope, rotated() / 2);
  if (score_scale) require_positive("the attention scale", *score_scale);
  if (score_cap != 0) require_positive("the soft cap on scores", score_cap);
  if (logit_cap != 0) require_positive("the soft cap on logits", logit_cap);
}

}  // namespace lockstep
