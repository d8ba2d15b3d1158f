#include "harness/cublas/dequantize.hpp"
#include "reference/codecs/block_values.hpp"

namespace lockstep {
namespace {

__global__ void dequantize(WeightTypeInfo type, const std::byte* blocks, unsigned values,
                           bool squares, double* out) {
  const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= values) return;
  const auto per_block = static_cast<unsigned>(type.block_values);
  const double value = reference::blocks::value_at(
      type.type, blocks + index / per_block * type.block_bytes, index % per_block);
  out[index] = squares ? value * value : value;
}

}  // namespace

void dequantize_on_device(WeightType type, const std::byte* blocks, size_t values, bool squares,
                          double* out, cudaStream_t stream) {
  constexpr unsigned threads = 256;
  cudaLaunchConfig_t config{};
  config.gridDim = static_cast<unsigned>(parts_of(values, threads));
  config.blockDim = threads;
  config.stream = stream;
  cuda::check(cudaLaunchKernelEx(&config, dequantize, info(type), blocks,
                                 static_cast<unsigned>(values), squares, out),
              "launching a kernel");
}

}  // namespace lockstep
