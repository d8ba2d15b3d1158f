#include "cuda/kernels/blocks.hpp"
#include "cuda/kernels/common.cuh"

// The kernels that read weights, one of each for every weight type.
namespace lockstep::cuda {
namespace {

using engine::Rows;

__device__ void store_octet(const Octet& decoded, WeightType type, std::byte* row,
                            unsigned column) {
  const float* v = decoded.values;
  if (type == WeightType::F32) {
    auto* to = reinterpret_cast<float4*>(row) + column / 4;
    to[0] = {v[0], v[1], v[2], v[3]};
    to[1] = {v[4], v[5], v[6], v[7]};
    return;
  }
  const Precision as = type == WeightType::F16 ? Precision::F16 : Precision::Bf16;
  reinterpret_cast<uint4*>(row)[column / octet] = {pair_in(as, v[0], v[1]), pair_in(as, v[2], v[3]),
                                                   pair_in(as, v[4], v[5]),
                                                   pair_in(as, v[6], v[7])};
}

// With `tokens`, it decodes their rows into plain f32 ones, scaled and rounded.
template <WeightType Type>
__global__ void decode_rows(Stored weight, const Token* tokens, float scale, Precision precision,
                            Stored to) {
  await_earlier_kernels();
  const unsigned column = (blockIdx.y * blockDim.x + threadIdx.x) * octet;
  if (column >= weight.cols) return;
  const size_t source = tokens != nullptr ? tokens[blockIdx.x] : blockIdx.x;
  const Octet decoded = decode_octet<Type>(weight.data + source * weight.pitch, column);
  std::byte* row = to.data + blockIdx.x * to.pitch;
  if (tokens == nullptr) return store_octet(decoded, to.type, row, column);
#pragma unroll
  for (unsigned i = 0; i < octet; ++i) {
    if (column + i < weight.cols)
      reinterpret_cast<float*>(row)[column + i] = rounded(precision, scale * decoded.values[i]);
  }
}

void launch_decode(const Launcher& launcher, const Stored& weight, const Token* tokens, float scale,
                   const Stored& to) {
  constexpr unsigned threads = 256;
  const dim3 blocks(to.rows, parts_of(weight.cols, threads * octet));
  with_type(weight.type, [&](auto type) {
    launch(launcher, {blocks, threads}, decode_rows<decltype(type)::value>, weight, tokens, scale,
           launcher.precision, to);
  });
}

constexpr unsigned product_threads = 128;
constexpr unsigned product_warps = product_threads / warp_lanes;
constexpr unsigned outputs_per_block = 2;

__device__ Octet aligned_inputs(const float* x) {
  const float4 a = reinterpret_cast<const float4*>(x)[0];
  const float4 b = reinterpret_cast<const float4*>(x)[1];
  return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

__device__ Octet last_inputs(const float* x, unsigned count) {
  Octet inputs;
#pragma unroll
  for (unsigned i = 0; i < octet; ++i) inputs.values[i] = i < count ? x[i] : 0;
  return inputs;
}

// No weight depends on the kernel before, so memory can be busy while that one ends.
__device__ void prefetch_start_of(const std::byte* row, size_t bytes) {
  constexpr unsigned sector_pair = 64;
  if (threadIdx.x * sector_pair < bytes) prefetch_to_l2(row + threadIdx.x * sector_pair);
}

// A block takes one row and two outputs. Blocks that share weights are neighbours.
template <WeightType Type>
__global__ __launch_bounds__(product_threads) void multiply_rows(Rows in, Stored weight,
                                                                 Finish finish, Precision precision,
                                                                 Rows out) {
  const auto rows = static_cast<unsigned>(in.count);
  const auto cols = static_cast<unsigned>(in.width);
  const unsigned row = blockIdx.x % rows;
  const size_t first = blockIdx.x / rows * outputs_per_block;
  const std::byte* weights[outputs_per_block];
#pragma unroll
  for (unsigned o = 0; o < outputs_per_block; ++o) {
    weights[o] = weight.data + min(first + o, weight.rows - 1) * weight.pitch;
    prefetch_start_of(weights[o], weight.pitch);
  }
  await_earlier_kernels();

  const float* x = in.data + row * in.width;
  float sums[outputs_per_block] = {};
  const auto accumulate = [&](unsigned column, const Octet& inputs) {
#pragma unroll
    for (unsigned o = 0; o < outputs_per_block; ++o) {
      const Octet decoded = decode_octet<Type>(weights[o], column);
#pragma unroll
      for (unsigned i = 0; i < octet; ++i)
        sums[o] = fmaf(decoded.values[i], inputs.values[i], sums[o]);
    }
  };
  constexpr unsigned step = product_threads * octet;
  [[maybe_unused]] constexpr int unrolled = blocks::block_values<Type> == 1 ? 4 : 1;
  const bool is_aligned = reinterpret_cast<uintptr_t>(x) % sizeof(float4) == 0;
  const unsigned whole = is_aligned ? cols - cols % octet : 0;
  unsigned column = threadIdx.x * octet;
#pragma unroll unrolled
  for (; column < whole; column += step) accumulate(column, aligned_inputs(x + column));
#pragma unroll 1
  for (; column < cols; column += step) accumulate(column, last_inputs(x + column, cols - column));

  auto& by_warp = shared_memory<float[outputs_per_block][product_warps]>();
#pragma unroll
  for (unsigned o = 0; o < outputs_per_block; ++o) {
    const float sum = over_lanes<Sum>(sums[o]);
    if (threadIdx.x % warp_lanes == 0) by_warp[o][threadIdx.x / warp_lanes] = sum;
  }
  __syncthreads();
  const size_t output = first + threadIdx.x;
  if (threadIdx.x >= outputs_per_block || output >= weight.rows) return;
  float sum = 0;
  for (const float part : by_warp[threadIdx.x]) sum += part;
  out.data[row * out.width + output] = rounded(precision, finished(sum, finish, output));
}

}  // namespace

void decode(const Launcher& launcher, const Stored& weight, const Stored& to) {
  launch_decode(launcher, weight, nullptr, 1, to);
}

void embed(const Launcher& launcher, const Stored& table, const Token* tokens, float scale,
           Rows out) {
  launch_decode(launcher, table, tokens, scale,
                {WeightType::F32, reinterpret_cast<std::byte*>(out.data), out.count, out.width,
                 out.width * sizeof(float)});
}

void multiply_directly(const Launcher& launcher, Rows in, const Stored& weight, Finish finish,
                       Rows out) {
  const dim3 blocks(parts_of(weight.rows, outputs_per_block) * in.count);
  with_type(weight.type, [&](auto type) {
    launch(launcher, {blocks, product_threads}, multiply_rows<decltype(type)::value>, in, weight,
           finish, launcher.precision, out);
  });
}

}  // namespace lockstep::cuda
