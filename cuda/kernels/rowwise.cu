#include <algorithm>
#include <numbers>

#include "cuda/kernels/blocks.hpp"
#include "cuda/kernels/common.cuh"
#include "engine/cache_blocks.hpp"

// The kernels that work on one value, pair, block or row at a time. `out` may be an input.
namespace lockstep::cuda {
namespace {

using engine::Rows;

constexpr unsigned values_per_thread = 4;

// Keeps several loads in flight for each thread.
template <typename Out, typename Formula>
__global__ void fill(Out* out, size_t count, Precision precision, Formula formula) {
  await_earlier_kernels();
  const size_t first = size_t{blockIdx.x} * blockDim.x * values_per_thread + threadIdx.x;
  decltype(formula.load(0)) inputs[values_per_thread];
#pragma unroll
  for (unsigned i = 0; i < values_per_thread; ++i) {
    if (first + i * blockDim.x < count) inputs[i] = formula.load(first + i * blockDim.x);
  }
#pragma unroll
  for (unsigned i = 0; i < values_per_thread; ++i) {
    const size_t index = first + i * blockDim.x;
    if (index >= count) return;
    const float value = formula(inputs[i], index);
    if constexpr (std::is_same_v<Out, float>) {
      out[index] = rounded(precision, value);
    } else {
      out[index] = bits_in(precision, value);
    }
  }
}

template <typename Out, typename Formula>
void launch_fill(const Launcher& launcher, Out* out, size_t count, const Formula& formula) {
  launch(launcher, one_thread_each(parts_of(count, values_per_thread)), fill<Out, Formula>, out,
         count, launcher.precision, formula);
}

struct Finished {
  Rows sums;
  Finish finish;

  __device__ float load(size_t index) const { return sums.data[index]; }
  __device__ float operator()(float sum, size_t index) const {
    return finished(sum, finish, finish.bias != nullptr ? index % sums.width : 0);
  }
};

struct OfTwo {
  const float* a;
  const float* b;

  __device__ float2 load(size_t index) const { return {a[index], b[index]}; }
};

struct Added : OfTwo {
  __device__ float operator()(float2 in, size_t /*index*/) const { return in.x + in.y; }
};

struct Gated : OfTwo {
  Activation kind;

  __device__ float activated(float x) const {
    constexpr float root_two = std::numbers::sqrt2_v<float>;
    if (kind == Activation::Gelu) return x * erfcf(-x / root_two) / 2;
    // (1 + tanh z) / 2 is the logistic function of 2z.
    constexpr float slope = 2 * root_two * std::numbers::inv_sqrtpi_v<float>;
    const float logit = kind == Activation::Silu ? x : slope * (x + 0.044715F * x * x * x);
    return x / (1 + expf(-logit));
  }
  __device__ float operator()(float2 in, size_t /*index*/) const { return activated(in.x) * in.y; }
};

// A block for each stretch of `size` values.
__global__ void normalize(const float* in, const float* gain, float gain_offset, float eps,
                          unsigned size, Precision precision, float* out) {
  await_earlier_kernels();
  in += size_t{blockIdx.x} * size;
  out += size_t{blockIdx.x} * size;
  const unsigned step = values_per_thread * blockDim.x;
  float values[values_per_thread];
  float gains[values_per_thread];
  const auto load = [&](unsigned first) {
#pragma unroll
    for (unsigned i = 0; i < values_per_thread; ++i) {
      const unsigned column = first + i * blockDim.x;
      values[i] = column < size ? in[column] : 0;
      gains[i] = column < size ? gain[column] : 0;
    }
  };
  float squares = 0;
  for (unsigned first = threadIdx.x; first < size; first += step) {
    load(first);
    for (const float value : values) squares = fmaf(value, value, squares);
  }
  const float rms = sqrtf(over_block<Sum>(squares) / static_cast<float>(size) + eps);
  for (unsigned first = threadIdx.x; first < size; first += step) {
    if (size > step) load(first);
#pragma unroll
    for (unsigned i = 0; i < values_per_thread; ++i) {
      const unsigned column = first + i * blockDim.x;
      if (column < size)
        out[column] = rounded(precision, values[i] / rms * (gains[i] + gain_offset));
    }
  }
}

struct Turning {
  const int32_t* positions;
  const double* frequencies;
  unsigned pairs;
  unsigned head_dim;
  bool is_interleaved;
  float magnitude;
};

// A thread for each pair of a row's heads, and for each column that is not rotated.
__global__ void rotate(Rows in, Turning turning, Precision precision, Rows out) {
  await_earlier_kernels();
  const unsigned per_head = turning.head_dim - turning.pairs;
  const unsigned index = blockIdx.y * blockDim.x + threadIdx.x;
  const unsigned head_start = index / per_head * turning.head_dim;
  if (head_start >= in.width) return;
  const float* from = in.data + blockIdx.x * in.width + head_start;
  float* to = out.data + blockIdx.x * in.width + head_start;
  const unsigned pair = index % per_head;
  if (pair >= turning.pairs) {
    to[turning.pairs + pair] = rounded(precision, from[turning.pairs + pair]);
    return;
  }
  const unsigned first = turning.is_interleaved ? 2 * pair : pair;
  const unsigned second = first + (turning.is_interleaved ? 1 : turning.pairs);
  const float a = from[first];
  const float b = from[second];
  double sine = 0;
  double cosine = 0;
  sincospi(turning.positions[blockIdx.x] * turning.frequencies[pair] * std::numbers::inv_pi, &sine,
           &cosine);
  const auto s = static_cast<float>(turning.magnitude * sine);
  const auto c = static_cast<float>(turning.magnitude * cosine);
  to[first] = rounded(precision, fmaf(a, c, -b * s));
  to[second] = rounded(precision, fmaf(a, s, b * c));
}

// A thread for each block of `to`.
__global__ void encode_rows(Stored from, Stored to, unsigned block_values, unsigned block_bytes) {
  await_earlier_kernels();
  const unsigned block = blockIdx.y * blockDim.x + threadIdx.x;
  if (block * block_values >= to.cols) return;
  const std::byte* row = from.data + blockIdx.x * from.pitch;
  std::byte* out = to.data + blockIdx.x * to.pitch + block * block_bytes;
  if (to.type == WeightType::F32) {
    *reinterpret_cast<float*>(out) = cached_value(from.type, row, block);
  } else if (block_values == 1) {
    *reinterpret_cast<uint16_t*>(out) =
        bits_in(to.type == WeightType::F16 ? Precision::F16 : Precision::Bf16,
                cached_value(from.type, row, block));
  } else {
    float values[engine::cache_block];
#pragma unroll 1
    for (unsigned i = 0; i < engine::cache_block; ++i)
      values[i] = cached_value(from.type, row, block * block_values + i);
    engine::encode_cache_block(
        to.type, values, [](float scale) { return bits_in(Precision::F16, scale); }, out);
  }
}

Shape by_row(size_t rows, size_t threads_per_row) {
  constexpr unsigned threads = 128;
  return {dim3(rows, parts_of(threads_per_row, threads)), threads};
}

}  // namespace

int kernel_architecture() {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, normalize), "looking for this build's kernels");
  return attributes.ptxVersion;
}

void finish_product(const Launcher& launcher, Finish finish, Rows out) {
  launch_fill(launcher, out.data, out.size(), Finished{out, finish});
}

void narrow(const Launcher& launcher, Rows in, uint16_t* out) {
  launch_fill(launcher, out, in.size(), Finished{in, {}});
}

void add(const Launcher& launcher, const engine::Add& op) {
  launch_fill(launcher, op.out.data, op.out.size(), Added{{op.a.data, op.b.data}});
}

void gated_activation(const Launcher& launcher, const engine::GatedActivation& op) {
  launch_fill(launcher, op.out.data, op.out.size(), Gated{{op.gate.data, op.up.data}, op.kind});
}

void rms_norm(const Launcher& launcher, const engine::RmsNorm& op, const float* gain) {
  const auto size = static_cast<unsigned>(op.gain.cols);
  const auto threads = std::min<unsigned>(rounded_up(parts_of(size, values_per_thread), warp_lanes),
                                          warp_lanes * warp_lanes);
  launch(launcher, {dim3(op.in.size() / size), threads}, normalize, op.in.data, gain,
         op.gain_offset, op.eps, size, launcher.precision, op.out.data);
}

void rope(const Launcher& launcher, const engine::Rope& op, const int32_t* positions,
          const double* frequencies) {
  const Turning turning{positions,
                        frequencies,
                        static_cast<unsigned>(op.frequencies.size()),
                        static_cast<unsigned>(op.head_dim),
                        op.pairing == QkOrder::Interleaved,
                        op.magnitude};
  const size_t per_row = op.in.width / op.head_dim * (op.head_dim - turning.pairs);
  launch(launcher, by_row(op.out.count, per_row), rotate, op.in, turning, launcher.precision,
         op.out);
}

void encode(const Launcher& launcher, const Stored& from, const Stored& to) {
  const WeightTypeInfo& type = info(to.type);
  launch(launcher, by_row(from.rows, to.cols / type.block_values), encode_rows, from, to,
         static_cast<unsigned>(type.block_values), static_cast<unsigned>(type.block_bytes));
}

}  // namespace lockstep::cuda
