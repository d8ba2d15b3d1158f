#pragma once

#include "cuda/kernels/blocks.hpp"
#include "cuda/kernels/common.cuh"

// What the attention kernels share: finding a block's queries, and fetching its keys and values.
namespace lockstep::cuda {

inline constexpr unsigned attention_threads = 128;

struct Query {
  size_t index = 0;  // row * heads + head
  unsigned begin = 0;
  unsigned end = 0;  // 0 for a place in a tile that no query fills

  __device__ bool exists() const { return end > 0; }
  __device__ bool sees(unsigned key) const { return key >= begin && key < end; }
};

// Blocks are numbered by group, tile and split. The last tiles see most keys, so they go first.
struct Tile {
  const AttentionJob& job;
  const HeadPair* heads;
  unsigned first_query;
  unsigned column;  // where the group's KV head starts in a row of the cache
  unsigned begin;   // of the keys in this split that any of the queries sees
  unsigned end = 0;

  __device__ explicit Tile(const AttentionJob& of_job)
      : job(of_job),
        heads(job.heads_by_group + blockIdx.x % job.plan.groups * job.plan.group_heads),
        first_query((job.plan.tiles - 1 - blockIdx.x / job.plan.groups) * job.plan.tile_queries),
        column(heads->kv * job.head_dim),
        begin(UINT_MAX) {
    const AttentionPlan& plan = job.plan;
    const unsigned last_row =
        min((first_query + plan.tile_queries - 1) / plan.group_heads, job.rows - 1);
    for (unsigned row = first_query / plan.group_heads; row <= last_row; ++row) {
      begin = min(begin, static_cast<unsigned>(job.visible[row].begin));
      end = max(end, static_cast<unsigned>(job.visible[row].end));
    }
    const unsigned split_begin = plan.first_key + blockIdx.y * plan.split_keys;
    begin = max(begin, split_begin);
    end = min(end, split_begin + plan.split_keys);
  }

  __device__ Query query(unsigned place) const {
    const unsigned row = (first_query + place) / job.plan.group_heads;
    if (row >= job.rows) return {};
    return {size_t{row} * job.heads + heads[(first_query + place) % job.plan.group_heads].query,
            static_cast<unsigned>(job.visible[row].begin),
            static_cast<unsigned>(job.visible[row].end)};
  }
};

inline dim3 blocks_of(const AttentionPlan& plan) { return {plan.groups * plan.tiles, plan.splits}; }

// What the weights gathered so far shrink by when the highest score rises.
__device__ inline float shrinking(float old_highest, float new_highest) {
  return old_highest == -INFINITY ? 0 : expf(old_highest - new_highest);
}

struct CachedRow {
  WeightType type;
  const std::byte* data;

  __device__ float operator[](unsigned column) const { return cached_value(type, data, column); }
};

__device__ inline CachedRow row_at(const Pages& pages, unsigned position) {
  size_t low = 0;
  for (size_t high = pages.count; high - low > 1;) {
    const size_t middle = (low + high) / 2;
    (pages.all[middle].first <= position ? low : high) = middle;
  }
  const Page page = low == 0 ? pages.first : pages.all[low];
  return {static_cast<WeightType>(page.type), page.data + (position - page.first) * page.pitch};
}

// Positions [first, first + keys) and columns [column, column + width) of the cache.
struct Window {
  unsigned first;
  unsigned keys;
  unsigned column;
  unsigned width;
};

// Calls put(key, column, four values) for all of Keys x Width, with zeros outside the window.
// Unused slots are never read: they may hold NaN.
template <unsigned Keys, unsigned Width, typename Put>
__device__ void fetch(const Pages& pages, Window window, const Put& put) {
  constexpr unsigned keys_at_once = attention_threads / (Width / 4);
  constexpr unsigned batch = 8;  // loads in flight
  static_assert(Keys % (batch * keys_at_once) == 0);
  const unsigned own_key = threadIdx.x / (Width / 4);
  const unsigned own = threadIdx.x % (Width / 4) * 4;

  const auto in_batches = [&](auto raw, const auto& widen) {
    using Raw = decltype(raw);
    const std::byte* start = pages.first.data + window.first * pages.first.pitch +
                             (window.column + own) / 4 * sizeof(Raw);
#pragma unroll 1
    for (unsigned first = own_key; first < Keys; first += batch * keys_at_once) {
      Raw loaded[batch] = {};
#pragma unroll
      for (unsigned i = 0; i < batch; ++i) {
        const unsigned key = first + i * keys_at_once;
        if (key < window.keys && own < window.width)
          loaded[i] = *reinterpret_cast<const Raw*>(start + key * pages.first.pitch);
      }
#pragma unroll
      for (unsigned i = 0; i < batch; ++i) put(first + i * keys_at_once, own, widen(loaded[i]));
    }
  };
  const auto type = static_cast<WeightType>(pages.first.type);
  const bool is_plain = pages.count == 1 && (window.column | window.width) % 4 == 0 &&
                        pages.first.pitch % sizeof(float4) == 0;
  if (is_plain && type == WeightType::F32)
    return in_batches(float4(), [](float4 values) { return values; });
  if (is_plain && (type == WeightType::F16 || type == WeightType::BF16)) {
    return in_batches(uint2(), [type](uint2 pairs) {
      const auto widen = [type](uint32_t bits) {
        return type == WeightType::F16 ? blocks::from_f16(bits) : blocks::from_bits(bits << 16);
      };
      return float4{widen(pairs.x), widen(pairs.x >> 16), widen(pairs.y), widen(pairs.y >> 16)};
    });
  }
#pragma unroll 1
  for (unsigned key = own_key; key < Keys; key += keys_at_once) {
    float4 values{};
    if (key < window.keys) {
      const CachedRow row = row_at(pages, window.first + key);
      const auto at = [&](unsigned i) { return i < window.width ? row[window.column + i] : 0; };
      values = {at(own), at(own + 1), at(own + 2), at(own + 3)};
    }
    put(key, own, values);
  }
}

}  // namespace lockstep::cuda
