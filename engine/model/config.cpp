#include "engine/model/config.hpp"

#include <array>
#include <cmath>

#include "engine/model/named.hpp"

namespace lockstep {
namespace {

constexpr auto activations = std::to_array<Choice<Activation>>({
    {"silu", Activation::Silu},
    {"swish", Activation::Silu},
    {"gelu", Activation::Gelu},
    {"gelu_pytorch_tanh", Activation::GeluTanh},
    {"gelu_new", Activation::GeluTanh},
});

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
  if (head_dim % 2 != 0) throw Error("RoPE needs an even head size, not {}", head_dim);
  if (!std::isfinite(norm_eps) || norm_eps < 0) throw Error("the norm epsilon is {}", norm_eps);
  if (!std::isfinite(rope_theta) || rope_theta <= 0) throw Error("the RoPE base is {}", rope_theta);
}

}  // namespace lockstep
