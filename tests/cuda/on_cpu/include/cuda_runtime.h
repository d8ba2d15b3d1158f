#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <climits>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <tuple>

#include "tests/cuda/on_cpu/threads.hpp"

// The CUDA language, as far as the kernels use it. `__shared__` is left out on purpose: shared
// memory comes from instructions.cuh, so that it can be poisoned for each block.

#define __global__
#define __device__
#define __launch_bounds__(threads)
// A function for both sides may differ between them, so the kernels' copy gets a name of its own.
#define __host__ __attribute__((abi_tag("device")))

// As aligned as on a device, so that UBSan reports a load that a GPU would refuse.
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

using cuda_on_cpu::blockDim;
using cuda_on_cpu::blockIdx;
using cuda_on_cpu::threadIdx;
using std::max;
using std::min;

#define __syncthreads() cuda_on_cpu::meet_block(__LINE__)
inline void __syncwarp() { cuda_on_cpu::meet_warp(); }

inline float __shfl_xor_sync(unsigned lanes, float value, unsigned distance) {
  cuda_on_cpu::require(lanes == UINT_MAX, "only shuffles of a whole warp are implemented");
  return cuda_on_cpu::exchange(value)[(cuda_on_cpu::lane() ^ distance) % cuda_on_cpu::warp_size];
}

template <typename Value>
Value __ldcs(const Value* at) {
  return *at;
}

// glibc declares a function of this name, which it does not export.
#define __expf(x) std::exp2((x)*std::numbers::log2e_v<float>)

inline void sincospi(double x, double* sine, double* cosine) {
  const double angle = std::remainder(x, 2.0) * std::numbers::pi;
  *sine = std::sin(angle);
  *cosine = std::cos(angle);
}

namespace cuda_on_cpu {

cudaError_t allow_shared_bytes(const void* kernel, int bytes);
cudaError_t describe_kernel(cudaFuncAttributes* attributes);
cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel,
                   std::function<void()> thread);

}  // namespace cuda_on_cpu

template <typename Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute /*attribute*/, int bytes) {
  return cuda_on_cpu::allow_shared_bytes(reinterpret_cast<const void*>(kernel), bytes);
}

template <typename Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel* /*kernel*/) {
  return cuda_on_cpu::describe_kernel(attributes);
}

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  return cuda_on_cpu::launch(
      *config, reinterpret_cast<const void*>(kernel),
      [kernel, copies = std::tuple<Parameters...>(arguments...)] { std::apply(kernel, copies); });
}
