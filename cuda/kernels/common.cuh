#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "cuda/kernels/instructions.cuh"
#include "cuda/kernels/kernels.hpp"

namespace lockstep::cuda {

inline constexpr unsigned warp_lanes = 32;
inline constexpr unsigned whole_warp = 0xFFFFFFFF;

struct Shape {
  dim3 blocks;
  unsigned threads;
  size_t shared_bytes = 0;
};

template <typename... Parameters, typename... Arguments>
void launch(const Launcher& launcher, Shape shape, void (*kernel)(Parameters...),
            const Arguments&... arguments) {
  if (shape.blocks.x == 0) return;
  constexpr size_t usual_shared_bytes = 48 << 10;
  if (shape.shared_bytes > usual_shared_bytes) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(shape.shared_bytes)),
          "reserving shared memory for heads of this size");
  }
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{shape.blocks,    shape.threads, shape.shared_bytes,
                                  launcher.stream, &early,        launcher.starts_early ? 1U : 0U};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

__device__ inline uint16_t bits_in(Precision precision, float value) {
  return precision == Precision::F16 ? __half_as_ushort(__float2half_rn(value))
                                     : __bfloat16_as_ushort(__float2bfloat16_rn(value));
}

__device__ inline uint32_t pair_in(Precision precision, float first, float second) {
  return bits_in(precision, first) | uint32_t{bits_in(precision, second)} << 16;
}

__device__ inline float rounded(Precision precision, float value) {
  if (precision == Precision::F16) return __half2float(__float2half_rn(value));
  return precision == Precision::Bf16 ? __bfloat162float(__float2bfloat16_rn(value)) : value;
}

__device__ inline float soft_capped(float value, float cap) {
  return cap == 0 ? value : cap * tanhf(value / cap);
}

__device__ inline float finished(float sum, Finish finish, size_t output) {
  return soft_capped(finish.bias != nullptr ? sum + finish.bias[output] : sum, finish.cap);
}

struct Sum {
  static constexpr float identity = 0;
  __device__ float operator()(float a, float b) const { return a + b; }
};

struct Highest {
  static constexpr float identity = -INFINITY;
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Over each `Lanes` neighbouring lanes, all of which get the result.
template <typename Combine, unsigned Lanes = warp_lanes>
__device__ float over_lanes(float value) {
#pragma unroll
  for (unsigned distance = Lanes / 2; distance > 0; distance /= 2)
    value = Combine()(value, __shfl_xor_sync(whole_warp, value, distance));
  return value;
}

// In a fixed order, so that results repeat. All threads get the result.
template <typename Combine>
__device__ float over_block(float value) {
  auto& by_warp = shared_memory<float[warp_lanes]>();
  const unsigned lane = threadIdx.x % warp_lanes;
  value = over_lanes<Combine>(value);
  __syncthreads();
  if (lane == 0) by_warp[threadIdx.x / warp_lanes] = value;
  __syncthreads();
  return over_lanes<Combine>(lane < blockDim.x / warp_lanes ? by_warp[lane] : Combine::identity);
}

inline Shape one_thread_each(size_t count) {
  constexpr unsigned threads = 256;
  return {static_cast<unsigned>(parts_of(count, threads)), threads};
}

}  // namespace lockstep::cuda
