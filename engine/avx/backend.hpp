#pragma once

#include "engine/backend.hpp"

namespace lockstep::avx {

// The CPU backend. It computes in f32; in f16 and bf16 it rounds the result of every op, as an
// engine with 16-bit activations and f32 accumulators does.
std::unique_ptr<engine::Backend> make_backend(const engine::BackendOptions& options);

}  // namespace lockstep::avx
