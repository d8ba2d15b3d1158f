#include "cuda/kernels/attention_tiles.cuh"

// Fused attention for long steps in f16 and bf16. Scores and sums stay in f32; only the weights of
// the values are rounded.
//
// A warp takes 16 queries, and multiplies in pieces of 16 x 16 by 16 x 8. Of each result, lane l
// holds columns 2 (l % 4) and the next, in rows l / 4 ("upper") and l / 4 + 8 ("lower").
namespace lockstep::cuda {
namespace {

constexpr unsigned chunk_keys = 64;

struct Piece {
  float values[4];  // two of the upper row, then two of the lower
};

template <Precision Type, unsigned HeadDim>
class WarpOfQueries {
 public:
  // The padding puts the rows of a matrix in different banks.
  using Chunk = uint16_t[chunk_keys][HeadDim + 8];

  __device__ explicit WarpOfQueries(const Tile& tile) : job_(tile.job) {
    const unsigned upper = threadIdx.x / warp_lanes * 16 + lane() / 4;
    own_[0] = tile.query(upper);
    own_[1] = tile.query(upper + 8);
    const auto pair = [&](const Query& query, unsigned column) {
      if (!query.exists()) return 0U;
      const float2 both = *reinterpret_cast<const float2*>(job_.queries + query.index * HeadDim +
                                                           column + lane() % 4 * 2);
      return pair_in(Type, both.x, both.y);
    };
#pragma unroll
    for (unsigned i = 0; i < HeadDim / 16; ++i) {
      queries_[i] = {pair(own_[0], 16 * i), pair(own_[1], 16 * i), pair(own_[0], 16 * i + 8),
                     pair(own_[1], 16 * i + 8)};
    }
  }

  __device__ void take_chunk(const Chunk& keys, const Chunk& values, unsigned first_key) {
    Piece weights[chunk_keys / 8] = {};
#pragma unroll
    for (unsigned j = 0; j < chunk_keys / 8; ++j) {
#pragma unroll
      for (unsigned i = 0; i < HeadDim / 32; ++i) {
        const uint4 k = load_matrices<false>(&keys[8 * j + lane() % 8][32 * i + lane() / 8 * 8]);
        multiply_add<Type>(queries_[2 * i], k.x, k.y, weights[j].values);
        multiply_add<Type>(queries_[2 * i + 1], k.z, k.w, weights[j].values);
      }
    }
    weigh<0>(weights, first_key);
    weigh<1>(weights, first_key);
#pragma unroll
    for (unsigned j = 0; j < chunk_keys / 16; ++j) {
      const float* a = weights[2 * j].values;
      const float* b = weights[2 * j + 1].values;
      const uint4 left = {pair_in(Type, a[0], a[1]), pair_in(Type, a[2], a[3]),
                          pair_in(Type, b[0], b[1]), pair_in(Type, b[2], b[3])};
#pragma unroll
      for (unsigned i = 0; i < HeadDim / 16; ++i) {
        const uint4 v =
            load_matrices<true>(&values[16 * j + lane() % 16][16 * i + lane() / 16 * 8]);
        multiply_add<Type>(left, v.x, v.y, sums_[2 * i].values);
        multiply_add<Type>(left, v.z, v.w, sums_[2 * i + 1].values);
      }
    }
  }

  __device__ void finish() const {
#pragma unroll
    for (unsigned half = 0; half < 2; ++half) {
      const float share = 1 / over_lanes<Sum, 4>(totals_[half]);
      if (!own_[half].exists()) continue;
      auto* out = reinterpret_cast<float2*>(job_.out + own_[half].index * HeadDim) + lane() % 4;
#pragma unroll
      for (unsigned i = 0; i < HeadDim / 8; ++i) {
        out[4 * i] = {rounded(Type, share * sums_[i].values[2 * half]),
                      rounded(Type, share * sums_[i].values[2 * half + 1])};
      }
    }
  }

 private:
  __device__ static unsigned lane() { return threadIdx.x % warp_lanes; }

  // Turns the products of the upper (0) or lower (1) query into weights.
  template <unsigned Half>
  __device__ void weigh(Piece (&pieces)[chunk_keys / 8], unsigned first_key) {
    const auto for_each = [&](const auto& change) {
#pragma unroll
      for (unsigned i = 0; i < chunk_keys / 4; ++i)
        change(pieces[i / 2].values[2 * Half + i % 2],
               first_key + i / 2 * 8 + lane() % 4 * 2 + i % 2);
    };
    for_each([&](float& value, unsigned /*key*/) { value *= job_.scale; });
    if (job_.cap != 0)
      for_each([&](float& value, unsigned /*key*/) { value = soft_capped(value, job_.cap); });
    float highest = highest_[Half];
    for_each([&](float& value, unsigned key) {
      value = own_[Half].sees(key) ? value : -INFINITY;
      highest = fmaxf(highest, value);
    });
    highest = over_lanes<Highest, 4>(highest);
    const float shrink = shrinking(highest_[Half], highest);
    highest_[Half] = highest;
    totals_[Half] *= shrink;
    // The quick exponential is far finer than the 16 bits that are kept of it.
    const float shift = highest == -INFINITY ? 0 : highest;
    for_each(
        [&](float& value, unsigned /*key*/) { totals_[Half] += value = __expf(value - shift); });
#pragma unroll
    for (Piece& sum : sums_) {
      sum.values[2 * Half] *= shrink;
      sum.values[2 * Half + 1] *= shrink;
    }
  }

  const AttentionJob& job_;
  Query own_[2];
  uint4 queries_[HeadDim / 16];
  Piece sums_[HeadDim / 8] = {};
  float highest_[2] = {-INFINITY, -INFINITY};
  float totals_[2] = {};  // of this lane's keys
};

template <Precision Type, unsigned HeadDim>
__global__ __launch_bounds__(attention_threads) void attend_in_pieces(AttentionJob job) {
  using Warp = WarpOfQueries<Type, HeadDim>;
  auto& chunks = shared_memory<typename Warp::Chunk[2]>();  // keys, then values
  await_earlier_kernels();
  const Tile tile(job);
  Warp queries(tile);
  for (unsigned first = tile.begin; first < tile.end; first += chunk_keys) {
    __syncthreads();
#pragma unroll 1
    for (unsigned side = 0; side < 2; ++side) {
      const Pages pages = side == 0 ? job.keys : job.values;
      fetch<chunk_keys, HeadDim>(pages, {first, tile.end - first, tile.column, HeadDim},
                                 [&](unsigned key, unsigned column, float4 four) {
                                   *reinterpret_cast<uint2*>(&chunks[side][key][column]) = {
                                       pair_in(Type, four.x, four.y),
                                       pair_in(Type, four.z, four.w)};
                                 });
    }
    __syncthreads();
    queries.take_chunk(chunks[0], chunks[1], first);
  }
  queries.finish();
}

template <Precision Type>
auto kernel_for(unsigned head_dim) {
  return head_dim == 64 ? attend_in_pieces<Type, 64> : attend_in_pieces<Type, 128>;
}

}  // namespace

void attend_on_tensor_cores(const Launcher& launcher, const AttentionJob& job) {
  launch(launcher, {blocks_of(job.plan), attention_threads},
         launcher.precision == Precision::F16 ? kernel_for<Precision::F16>(job.head_dim)
                                              : kernel_for<Precision::Bf16>(job.head_dim),
         job);
}

}  // namespace lockstep::cuda
