#pragma once

#include <cfloat>

#include "engine/avx/kernels/attention.hpp"

// Attention for queries that share a KV head, with one in each lane and an online softmax. Keys and
// values are broadcast, so both products run like a matrix product and nothing is summed across
// lanes.
namespace lockstep::avx::LOCKSTEP_ISA {

template <size_t Vectors>
class QueryTile {
 public:
  LOCKSTEP_SIMD QueryTile(const engine::Attention& op, std::span<const Query> queries,
                          float* scratch)
      : op_(op),
        queries_(queries),
        size_(op.head_dim),
        column_(op.kv_head_of[queries[0].head] * size_),
        transposed_(reinterpret_cast<Lanes*>(scratch)),
        sums_(transposed_ + size_),
        weights_(sums_ + size_),
        decoded_(reinterpret_cast<float*>(weights_ + chunk_keys)) {
    for (size_t i = 0; i < Vectors * lanes; ++i) {
      // Spare lanes repeat the last query.
      const Query query = queries[std::min(i, queries.size() - 1)];
      const float* own = op.queries.row(query.row) + query.head * size_;
      for (size_t column = 0; column < size_; ++column)
        reinterpret_cast<float*>(transposed_ + column)[i] = own[column];
      const auto [begin, end] = op.visible[query.row];
      begins_[i / lanes][i % lanes] = static_cast<int32_t>(begin);
      ends_[i / lanes][i % lanes] = static_cast<int32_t>(end);
      seen_by_any_ = {std::min(seen_by_any_.begin, begin), std::max(seen_by_any_.end, end)};
      seen_by_all_ = {std::max(seen_by_all_.begin, begin), std::min(seen_by_all_.end, end)};
    }
    std::fill_n(sums_, size_, Lanes{});
    highest_.fill(splat(-FLT_MAX));
  }

  LOCKSTEP_SIMD void run() {
    for (size_t first = seen_by_any_.begin; first < seen_by_any_.end; first += chunk_keys) {
      const engine::KeyRange keys{first, std::min(first + chunk_keys, seen_by_any_.end)};
      const bool is_ragged = keys.begin < seen_by_all_.begin || keys.end > seen_by_all_.end;
      const size_t count = keys.end - keys.begin;
      const Chunk k = read_chunk(op_.keys, keys, column_, size_, decoded_);
      multiply<false>(transposed_, size_, {k.data, k.stride, 1}, count, nullptr, weights_);
      const Lanes shrink = weigh(keys, is_ragged);
      const Chunk v = read_chunk(op_.values, keys, column_, size_, decoded_);
      (is_ragged ? multiply<true> : multiply<false>)(weights_, count, {v.data, 1, v.stride}, size_,
                                                     &shrink, sums_);
    }
    for (size_t i = 0; i < queries_.size(); ++i) {
      float* out = op_.out.row(queries_[i].row) + queries_[i].head * size_;
      const float total = totals_[i / lanes][i % lanes];
      for (size_t column = 0; column < size_; ++column)
        out[column] = reinterpret_cast<const float*>(sums_ + column)[i] / total;
    }
  }

 private:
  using Lanes = std::array<Vec, Vectors>;

  struct Factors {
    const float* data;
    size_t per_output;
    size_t per_term;
  };

  // out[o] = out[o] * shrink + the sum over t of terms[t] * factors[o][t]. With SkipsZeros, a value
  // that is not finite stays out of the rows that do not see it.
  template <size_t Outputs, bool SkipsZeros>
  LOCKSTEP_SIMD static void multiply_some(const Lanes* terms, size_t depth, Factors factors,
                                          const Lanes* shrink, Lanes* out) {
    std::array<Lanes, Outputs> sums{};
    for (size_t t = 0; t < depth; ++t, factors.data += factors.per_term) {
      const Lanes term = terms[t];
#pragma GCC unroll 8
      for (size_t o = 0; o < Outputs; ++o) {
        const Vec factor = splat(factors.data[o * factors.per_output]);
#pragma GCC unroll 2
        for (size_t v = 0; v < Vectors; ++v) {
          const Vec sum = fma(term[v], factor, sums[o][v]);
          sums[o][v] = SkipsZeros ? (term[v] == 0 ? sums[o][v] : sum) : sum;
        }
      }
    }
#pragma GCC unroll 8
    for (size_t o = 0; o < Outputs; ++o) {
#pragma GCC unroll 2
      for (size_t v = 0; v < Vectors; ++v)
        out[o][v] = shrink != nullptr ? fma(out[o][v], (*shrink)[v], sums[o][v]) : sums[o][v];
    }
  }

  template <bool SkipsZeros>
  LOCKSTEP_SIMD static void multiply(const Lanes* terms, size_t depth, Factors factors,
                                     size_t outputs, const Lanes* shrink, Lanes* out) {
    constexpr size_t most = tile_outputs >= 8 || Vectors == 1 ? 8 : 4;
    for (; outputs >= most; outputs -= most, out += most, factors.data += most * factors.per_output)
      multiply_some<most, SkipsZeros>(terms, depth, factors, shrink, out);
    for (; outputs > 0; --outputs, ++out, factors.data += factors.per_output)
      multiply_some<1, SkipsZeros>(terms, depth, factors, shrink, out);
  }

  // Turns the chunk's products into weights, and returns what the earlier ones shrink by.
  LOCKSTEP_SIMD Lanes weigh(engine::KeyRange keys, bool is_ragged) {
    const size_t count = keys.end - keys.begin;
    auto* products = reinterpret_cast<float*>(weights_);
    for (size_t i = 0; i < count * Vectors * lanes; ++i) products[i] *= op_.scale;
    if (op_.cap != 0) soft_cap(products, count * Vectors * lanes, op_.cap);
    Lanes shrink;
    for (size_t v = 0; v < Vectors; ++v) {
      Vec highest = highest_[v];
      for (size_t j = 0; j < count; ++j) {
        Vec& score = weights_[j][v];
        const Ints key = Ints{} + static_cast<int32_t>(keys.begin + j);
        if (is_ragged) score = key >= begins_[v] && key < ends_[v] ? score : splat(-INFINITY);
        highest = score > highest ? score : highest;
      }
      Vec total{};
      for (size_t j = 0; j < count; ++j) total += weights_[j][v] = exp(weights_[j][v] - highest);
      shrink[v] = exp(highest_[v] - highest);
      totals_[v] = fma(totals_[v], shrink[v], total);
      highest_[v] = highest;
    }
    return shrink;
  }

  const engine::Attention& op_;
  std::span<const Query> queries_;
  size_t size_;
  size_t column_;
  Lanes* transposed_;  // by column of the head
  Lanes* sums_;        // likewise
  Lanes* weights_;     // by key of the chunk
  float* decoded_;
  std::array<Ints, Vectors> begins_{};
  std::array<Ints, Vectors> ends_{};
  engine::KeyRange seen_by_any_{SIZE_MAX, 0};
  engine::KeyRange seen_by_all_{0, SIZE_MAX};
  Lanes highest_{};
  Lanes totals_{};
};

LOCKSTEP_SIMD void attention(const engine::Attention& op, std::span<const Query> queries,
                             float* scratch) {
  const size_t group_size = op.queries.width / op.keys.front().width;
  if (op.out.count < fewest_packed_rows && 4 * group_size < lanes) {
    for (const Query query : queries) attend_alone(op, query, scratch);
    return;
  }
  if (queries.size() > lanes) {
    QueryTile<2>(op, queries, scratch).run();
  } else {
    QueryTile<1>(op, queries, scratch).run();
  }
  // A tile never holds a whole row of scores, so an observer gets them from a pass of their own.
  for (size_t i = 0; op.scores.count > 0 && i < queries.size(); ++i)
    weigh_keys(op, queries[i], scratch + chunk_keys * chunk_stride(op.head_dim), scratch);
}

}  // namespace lockstep::avx::LOCKSTEP_ISA
