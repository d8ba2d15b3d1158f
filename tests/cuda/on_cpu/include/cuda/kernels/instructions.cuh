#pragma once

#include <cuda_runtime.h>

#include "tests/cuda/on_cpu/tensor_cores.hpp"

// Takes the place of the file of this name among the kernels, which says what each function does.
namespace lockstep::cuda {

template <typename Value>
Value& shared_memory() {
  static const char key = 0;
  return *static_cast<Value*>(cuda_on_cpu::static_shared(&key, sizeof(Value)));
}

template <typename Value>
Value* dynamic_shared_memory() {
  return static_cast<Value*>(cuda_on_cpu::dynamic_shared());
}

inline void await_earlier_kernels() { cuda_on_cpu::note_await(); }

inline void prefetch_to_l2(const std::byte* /*at*/) {}

template <Precision Type>
void multiply_add(uint4 left, uint32_t right_top, uint32_t right_bottom, float (&sums)[4]) {
  cuda_on_cpu::mma(Type, {left.x, left.y, left.z, left.w}, {right_top, right_bottom}, sums);
}

template <bool Transposed>
uint4 load_matrices(const uint16_t* row) {
  const auto [x, y, z, w] = cuda_on_cpu::ldmatrix(row, Transposed);
  return {x, y, z, w};
}

}  // namespace lockstep::cuda
