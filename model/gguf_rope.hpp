#pragma once

#include "model/config.hpp"
#include "model/gguf_settings.hpp"

namespace lockstep {

// Reads the RoPE settings into `config`, and takes the tensor of frequency factors out of `store`.
void read_gguf_rope(GgufSettings& settings, TensorStore& store, ModelConfig& config);

// What a converter stores for llama3 scaling: how much each pair is slowed.
std::vector<float> llama3_divisors(const RopeConfig& rope, size_t pairs);

}  // namespace lockstep
