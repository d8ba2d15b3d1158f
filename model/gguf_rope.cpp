#include "model/gguf_rope.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace lockstep {
namespace {

void read_scaling(GgufSettings& settings, ModelConfig& config) {
  RopeConfig& rope = config.rope;
  // As in llama.cpp, a factor without a type is linear, and a factor of 0 is none.
  const RopeScaling scaling = parse_rope_scaling(settings.text("rope.scaling.type", "linear"));
  const float factor = settings.real("rope.scaling.factor", settings.real("rope.scale_linear", 0));
  const size_t original_context =
      settings.count("rope.scaling.original_context_length", config.context);
  settings.ignore("rope.scaling.finetuned");
  // These do nothing without YaRN. The second name of each is Ollama's.
  const float slow_turns =
      settings.real("rope.scaling.yarn_beta_slow", settings.real("rope.scaling.beta_slow", 1));
  const float fast_turns =
      settings.real("rope.scaling.yarn_beta_fast", settings.real("rope.scaling.beta_fast", 32));
  const float blend = settings.real("rope.scaling.yarn_ext_factor",
                                    settings.real("rope.scaling.extrapolation_factor", 1));
  const bool truncates = settings.count("rope.scaling.yarn_truncate", 1) != 0;
  // The converter writes either attn_factor or attention_factor here, and llama.cpp uses neither.
  settings.ignore("rope.scaling.yarn_attn_factor");
  if (scaling == RopeScaling::None || factor == 0 || factor == 1) return;
  rope.scaling = scaling;
  rope.factor = factor;
  if (scaling != RopeScaling::Yarn) return;
  // To llama.cpp a negative one is unset.
  if (blend >= 0 && blend != 1)
    throw Error("a YaRN extrapolation factor (yarn_ext_factor) of {} is not supported", blend);
  rope.original_context = original_context;
  rope.slow_turns = slow_turns;
  rope.fast_turns = fast_turns;
  rope.truncates = truncates;
  rope.magnitude = static_cast<float>(yarn_magnitude(factor));
}

// So that the file has the same architecture as the folder that it was converted from.
void recognise_llama3(RopeConfig& rope) {
  RopeConfig guess = rope;
  guess.scaling = RopeScaling::Llama3;
  guess.factor = std::ranges::max(rope.divisors);
  guess.fast_turns = 4;
  for (guess.original_context = 2; guess.original_context <= 1U << 24;
       guess.original_context *= 2) {
    const auto close = [](float a, float b) { return std::abs(a - b) <= 1e-5F * b; };
    if (std::ranges::equal(rope.divisors, llama3_divisors(guess, rope.divisors.size()), close)) {
      rope = guess;
      return;
    }
  }
}

void read_divisors(TensorStore& store, RopeConfig& rope) {
  const auto stored = store.tensors.extract("rope_freqs.weight");
  if (!stored) return;
  const StoredTensor& tensor = stored.mapped();
  if (tensor.type != &info(WeightType::F32) || tensor.shape.size() != 1 || tensor.shape[0] == 0) {
    throw Error("tensor 'rope_freqs.weight' must be a vector of f32");
  }
  if (rope.scaling != RopeScaling::None) {
    throw Error("'rope_freqs.weight' beside {} RoPE scaling is not supported",
                name_of(rope.scaling));
  }
  rope.divisors.resize(tensor.shape[0]);
  std::memcpy(rope.divisors.data(), tensor.data, rope.divisors.size() * sizeof(float));
  recognise_llama3(rope);
}

}  // namespace

void read_gguf_rope(GgufSettings& settings, TensorStore& store, ModelConfig& config) {
  if (store.tensors.contains("rope_factors_long.weight"))
    throw Error("RoPE scaling 'longrope' is not supported");
  // "global" and "local" are Ollama's names.
  config.rope.theta =
      settings.real("rope.freq_base", settings.real("rope.global.freq_base", 10000));
  config.set_rotated(settings.count("rope.dimension_count", config.head_dim));
  settings.refuse_unless("rope.scaling.attn_factor", 1);
  read_scaling(settings, config);
  read_divisors(store, config.rope);
  if (config.window_rope) {
    config.window_rope->theta = settings.real(
        "rope.freq_base_swa", settings.real("rope.local.freq_base", config.window_rope->theta));
  } else if (config.window > 0) {
    settings.refuse_unless("rope.freq_base_swa", config.rope.theta);
  } else {
    settings.ignore("rope.freq_base_swa");
  }
}

std::vector<float> llama3_divisors(const RopeConfig& rope, size_t pairs) {
  std::vector<float> divisors(pairs);
  for (size_t pair = 0; pair < pairs; ++pair) {
    const double wavelength =
        2 * std::numbers::pi *
        std::pow(rope.theta, static_cast<double>(pair) / static_cast<double>(pairs));
    const double turns = static_cast<double>(rope.original_context) / wavelength;
    const double kept =
        std::clamp((turns - rope.slow_turns) / (rope.fast_turns - rope.slow_turns), 0.0, 1.0);
    divisors[pair] = static_cast<float>(1 / (kept + (1 - kept) / rope.factor));
  }
  return divisors;
}

}  // namespace lockstep
