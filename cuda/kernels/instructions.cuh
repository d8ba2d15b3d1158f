#pragma once

#include <cuda_runtime.h>

#include <cstddef>

#include "model/precision.hpp"

// All that the kernels need beyond plain C++: shared memory and single PTX instructions. The tests
// run the kernels on a CPU by putting another file in this one's place.
namespace lockstep::cuda {

// The block's one variable of this type.
template <typename Value>
__device__ Value& shared_memory() {
  alignas(16) __shared__ Value value;
  return value;
}

// As many bytes as the launch asked for.
template <typename Value>
__device__ Value* dynamic_shared_memory() {
  extern __shared__ uint4 launch_memory[];
  return reinterpret_cast<Value*>(launch_memory);
}

// Every thread of every kernel calls this before it touches memory. On Hopper and later the next
// kernel then starts at once and waits here, which hides the gaps between a decode step's launches.
// For the same reason no pointer is __restrict__: its loads could be moved above the wait.
__device__ inline void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void prefetch_to_l2(const std::byte* at) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(at));
}

// A warp adds the product of a 16 x 16 and a 16 x 8 matrix to its sums. Before Ampere there is no
// such instruction, and plan_attention chooses no kernel that uses it.
template <Precision Type>
__device__ void multiply_add(uint4 left, uint32_t right_top, uint32_t right_bottom,
                             float (&sums)[4]) {
#if __CUDA_ARCH__ >= 800
#define LOCKSTEP_MMA(type)                                              \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])      \
      : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right_top), "r"(right_bottom))
#else
#define LOCKSTEP_MMA(type) ((void)left, (void)right_top, (void)right_bottom, (void)sums, __trap())
#endif
  if constexpr (Type == Precision::F16) LOCKSTEP_MMA("f16");
  if constexpr (Type == Precision::Bf16) LOCKSTEP_MMA("bf16");
#undef LOCKSTEP_MMA
}

// Four 8 x 8 matrices from shared memory. Each lane names one of their 32 rows.
template <bool Transposed>
__device__ uint4 load_matrices(const uint16_t* row) {
  uint4 out;
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(row));
#define LOCKSTEP_LDMATRIX(mode)                                                           \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" mode ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(out.x), "=r"(out.y), "=r"(out.z), "=r"(out.w)                       \
               : "r"(address)                                                             \
               : "memory")
  if constexpr (Transposed) LOCKSTEP_LDMATRIX(".trans");
  if constexpr (!Transposed) LOCKSTEP_LDMATRIX("");
#undef LOCKSTEP_LDMATRIX
  return out;
}

}  // namespace lockstep::cuda
