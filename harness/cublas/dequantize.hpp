#pragma once

#include "cuda/runtime/device.hpp"
#include "model/weight.hpp"

namespace lockstep {

// The exact values of blocks in device memory, or their squares.
void dequantize_on_device(WeightType type, const std::byte* blocks, size_t values, bool squares,
                          double* out, cudaStream_t stream);

}  // namespace lockstep
