#include "cuda/kernels/attention_tiles.cuh"

// Fused attention with an online softmax, in f32, for any head size and any cache.
namespace lockstep::cuda {
namespace {

constexpr unsigned warps = attention_threads / warp_lanes;
constexpr unsigned chunk_keys = AttentionPlan::chunk_keys;
constexpr unsigned slab_columns = AttentionPlan::slab_columns;
constexpr unsigned slab_stride = AttentionPlan::slab_stride;
static_assert(chunk_keys == warp_lanes && slab_columns == 4 * warp_lanes);

__device__ float dot_plus(float4 a, float4 b, float sum) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

__device__ float4 scaled_plus(float factor, float4 a, float4 b) {
  return {fmaf(factor, a.x, b.x), fmaf(factor, a.y, b.y), fmaf(factor, a.z, b.z),
          fmaf(factor, a.w, b.w)};
}

// A warp takes `Own` queries. For their scores a lane takes one key, and for their sums of values
// four columns.
template <unsigned Own>
class WarpOfQueries {
 public:
  __device__ WarpOfQueries(const Tile& tile, float4* shared)
      : tile_(tile),
        job_(tile.job),
        quads_((job_.head_dim + 3) / 4),
        slab_(shared),
        queries_(slab_ + chunk_keys * slab_stride + warp() * Own * quads_),
        sums_(queries_ + warps * Own * quads_),
        weights_(
            reinterpret_cast<float*>(slab_ + chunk_keys * slab_stride + 2 * warps * Own * quads_) +
            warp() * Own * chunk_keys) {
#pragma unroll
    for (unsigned q = 0; q < Own; ++q) {
      own_[q] = tile.query(warp() * Own + q);
      highest_[q] = -INFINITY;
      totals_[q] = 0;
      for (unsigned i = lane(); i < 4 * quads_; i += warp_lanes) {
        const bool exists = own_[q].exists() && i < job_.head_dim;
        floats(queries_, q)[i] = exists ? job_.queries[own_[q].index * job_.head_dim + i] : 0;
        floats(sums_, q)[i] = 0;
      }
    }
  }

  __device__ void take_chunk(unsigned first_key) {
    float scores[Own] = {};
    for_each_slab(job_.keys, first_key, [&](unsigned first_quad, unsigned quads) {
#pragma unroll 4
      for (unsigned i = 0; i < quads; ++i) {
        const float4 key = slab_[lane() * slab_stride + i];
#pragma unroll
        for (unsigned q = 0; q < Own; ++q)
          scores[q] = dot_plus(queries_[q * quads_ + first_quad + i], key, scores[q]);
      }
    });
    float shrink[Own];
#pragma unroll
    for (unsigned q = 0; q < Own; ++q) shrink[q] = weigh(q, scores[q], first_key + lane());

    for_each_slab(job_.values, first_key, [&](unsigned first_quad, unsigned quads) {
      if (lane() >= quads) return;
      float4 added[Own] = {};
#pragma unroll 4
      for (unsigned key = 0; key < chunk_keys; ++key) {
        const float4 value = slab_[key * slab_stride + lane()];
#pragma unroll
        for (unsigned q = 0; q < Own; ++q)
          added[q] = scaled_plus(weights_[key * Own + q], value, added[q]);
      }
#pragma unroll
      for (unsigned q = 0; q < Own; ++q) {
        float4& sum = sums_[q * quads_ + first_quad + lane()];
        sum = scaled_plus(shrink[q], sum, added[q]);
      }
    });
  }

  __device__ void finish(Precision precision) {
    __syncwarp();
    const unsigned size = job_.head_dim;
#pragma unroll
    for (unsigned q = 0; q < Own; ++q) {
      const float total = over_lanes<Sum>(totals_[q]);
      if (!own_[q].exists()) continue;
      if (job_.plan.splits == 1) {
        for (unsigned i = lane(); i < size; i += warp_lanes)
          job_.out[own_[q].index * size + i] = rounded(precision, floats(sums_, q)[i] / total);
        continue;
      }
      float* partial = job_.partials + (own_[q].index * job_.plan.splits + blockIdx.y) * (size + 2);
      for (unsigned i = lane(); i < size; i += warp_lanes) partial[i] = floats(sums_, q)[i];
      if (lane() < 2) partial[size + lane()] = lane() == 0 ? highest_[q] : total;
    }
  }

 private:
  __device__ static unsigned warp() { return threadIdx.x / warp_lanes; }
  __device__ static unsigned lane() { return threadIdx.x % warp_lanes; }
  __device__ float* floats(float4* rows, unsigned q) const {
    return reinterpret_cast<float*>(rows + q * quads_);
  }

  template <typename Use>
  __device__ void for_each_slab(const Pages& pages, unsigned first_key, const Use& use) {
    for (unsigned column = 0; column < job_.head_dim; column += slab_columns) {
      const unsigned width = min(slab_columns, job_.head_dim - column);
      __syncthreads();
      fetch<chunk_keys, slab_columns>(
          pages, {first_key, tile_.end - first_key, tile_.column + column, width},
          [&](unsigned key, unsigned i, float4 four) { slab_[key * slab_stride + i / 4] = four; });
      __syncthreads();
      use(column / 4, (width + 3) / 4);
    }
  }

  // Returns what the query's earlier weights shrink by.
  __device__ float weigh(unsigned q, float product, unsigned key) {
    const bool is_seen = key < tile_.end && own_[q].sees(key);
    const float score = is_seen ? soft_capped(job_.scale * product, job_.cap) : -INFINITY;
    const float highest = fmaxf(highest_[q], over_lanes<Highest>(score));
    const float shrink = shrinking(highest_[q], highest);
    const float weight = is_seen ? expf(score - highest) : 0;
    weights_[lane() * Own + q] = weight;
    totals_[q] = fmaf(totals_[q], shrink, weight);
    highest_[q] = highest;
    return shrink;
  }

  const Tile& tile_;
  const AttentionJob& job_;
  unsigned quads_;
  // In shared memory, whose size plan_attention works out. All but the slab are this warp's.
  float4* slab_;     // chunk_keys x slab_stride
  float4* queries_;  // Own x quads
  float4* sums_;     // Own x quads
  float* weights_;   // chunk_keys x Own
  Query own_[Own];
  float highest_[Own];
  float totals_[Own];  // of this lane's keys
};

template <unsigned Queries>
__global__ __launch_bounds__(attention_threads) void attend_in_tiles(AttentionJob job,
                                                                     Precision precision) {
  await_earlier_kernels();
  const Tile tile(job);
  WarpOfQueries<Queries / warps> queries(tile, dynamic_shared_memory<float4>());
  for (unsigned key = tile.begin; key < tile.end; key += chunk_keys) queries.take_chunk(key);
  queries.finish(precision);
}

// A block for each query.
__global__ void join_splits(AttentionJob job, Precision precision) {
  float* shares = dynamic_shared_memory<float>();
  await_earlier_kernels();
  const unsigned size = job.head_dim;
  const unsigned splits = job.plan.splits;
  const float* partials = job.partials + size_t{blockIdx.x} * splits * (size + 2);
  float highest = -INFINITY;
  for (unsigned split = threadIdx.x; split < splits; split += blockDim.x)
    highest = fmaxf(highest, partials[split * (size + 2) + size]);
  highest = over_block<Highest>(highest);
  float total = 0;
  for (unsigned split = threadIdx.x; split < splits; split += blockDim.x) {
    shares[split] = shrinking(partials[split * (size + 2) + size], highest);
    total = fmaf(shares[split], partials[split * (size + 2) + size + 1], total);
  }
  total = over_block<Sum>(total);
  for (unsigned i = threadIdx.x; i < size; i += blockDim.x) {
    float sum = 0;
#pragma unroll 8
    for (unsigned split = 0; split < splits; ++split)
      sum = fmaf(shares[split], partials[split * (size + 2) + i], sum);
    job.out[size_t{blockIdx.x} * size + i] = rounded(precision, sum / total);
  }
}

// A block for each query, and a thread for each key. Scores stay in f32 until the softmax is done.
__global__ void expose(AttentionJob job, engine::Rows all_scores, engine::Rows all_probs,
                       Precision precision) {
  await_earlier_kernels();
  const unsigned row = blockIdx.x / job.heads;
  const HeadPair head = job.heads_by_group[blockIdx.x % job.heads];
  const size_t index = size_t{row} * job.heads + head.query;
  const auto slots = static_cast<unsigned>(all_scores.width / job.heads);
  const Query query{index, static_cast<unsigned>(job.visible[row].begin),
                    static_cast<unsigned>(job.visible[row].end)};
  const auto score_of = [&](unsigned key) {
    const CachedRow cached = row_at(job.keys, key);
    float product = 0;
    for (unsigned i = 0; i < job.head_dim; ++i) {
      product =
          fmaf(job.queries[index * job.head_dim + i], cached[head.kv * job.head_dim + i], product);
    }
    return soft_capped(job.scale * product, job.cap);
  };
  float* scores = all_scores.data + index * slots;
  float highest = -INFINITY;
  for (unsigned key = threadIdx.x; key < query.end; key += blockDim.x) {
    if (!query.sees(key)) continue;
    const float score = score_of(key);
    if (key < slots) scores[key] = score;
    highest = fmaxf(highest, score);
  }
  highest = over_block<Highest>(highest);
  float total = 0;
  for (unsigned key = threadIdx.x; key < query.end; key += blockDim.x) {
    if (query.sees(key)) total += expf((key < slots ? scores[key] : score_of(key)) - highest);
  }
  total = over_block<Sum>(total);
  for (unsigned key = threadIdx.x; key < slots; key += blockDim.x) {
    const bool is_seen = query.sees(key);
    if (all_probs.count > 0) {
      all_probs.data[index * slots + key] =
          is_seen ? rounded(precision, expf(scores[key] - highest) / total) : 0;
    }
    scores[key] = is_seen ? rounded(precision, scores[key]) : 0;
  }
}

}  // namespace

void attend(const Launcher& launcher, const AttentionJob& job) {
  const AttentionPlan& plan = job.plan;
  launch(launcher, {blocks_of(plan), attention_threads, plan.shared_bytes},
         plan.tile_queries == AttentionPlan::wide_tile
             ? attend_in_tiles<AttentionPlan::wide_tile>
             : attend_in_tiles<AttentionPlan::narrow_tile>,
         job, launcher.precision);
  if (plan.splits == 1) return;
  launch(launcher, {job.rows * job.heads, attention_threads, plan.splits * sizeof(float)},
         join_splits, job, launcher.precision);
}

void expose_attention(const Launcher& launcher, const AttentionJob& job, engine::Rows scores,
                      engine::Rows probs) {
  launch(launcher, {job.rows * job.heads, attention_threads}, expose, job, scores, probs,
         launcher.precision);
}

}  // namespace lockstep::cuda
