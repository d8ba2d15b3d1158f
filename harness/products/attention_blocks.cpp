#include "harness/products/attention_blocks.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/dense_math.hpp"

namespace lockstep {
namespace {

LOCKSTEP_FOR_EACH_CPU void masked_softmax(double* scores, const double* times_seen, size_t size,
                                          double sink) {
  double highest = sink;
#pragma omp simd reduction(max : highest)
  for (size_t i = 0; i < size; ++i) {
    const double score = scores[i];
    const double seen = times_seen[i] > 0 ? score : -HUGE_VAL;
    highest = seen > highest ? seen : highest;
  }
  double total = 0;
#pragma omp simd reduction(+ : total)
  for (size_t i = 0; i < size; ++i) {
    const double term = times_seen[i] * dense_exp(scores[i] - highest);
    scores[i] = times_seen[i] > 0 ? term : 0;
    total += scores[i];
  }
  const double share = 1 / (total + std::exp(sink - highest));
  for (size_t i = 0; i < size; ++i) scores[i] *= share;
}

}  // namespace

BlockMask::BlockMask(const AttentionShape& shape, const Call& call, RowRange rows) {
  RowRange stretch{SIZE_MAX, 0};
  for (size_t row = rows.begin; row < rows.end; ++row) {
    reference::VisibleKeys visible = visible_keys(shape, call, row);
    first_columns.push_back(visible.first_column);
    const auto [first, last] = std::ranges::minmax(seen.emplace_back(std::move(visible.rows)));
    stretch = {std::min(stretch.begin, first), std::max(stretch.end, last + 1)};
  }
  // In a batch, the keys of other sequences lie between them.
  std::vector<uint32_t> places(stretch.size());
  for (const std::vector<size_t>& own : seen) {
    for (const size_t key : own) places[key - stretch.begin] = 1;
  }
  for (size_t i = 0; i < places.size(); ++i) {
    if (std::exchange(places[i], keys.size()) != 0) keys.push_back(stretch.begin + i);
  }
  times_seen = Matrix(rows, keys.size());
  for (size_t row = rows.begin; row < rows.end; ++row) {
    for (size_t& key : seen[row - rows.begin]) ++times_seen[row][key = places[key - stretch.begin]];
  }
}

AttentionBlock::AttentionBlock(const AttentionShape& shape, const Call& call, const BlockMask& mask,
                               size_t head)
    : shape_(shape), products_(*call.compute.products), mask_(mask), head_(head) {}

Matrix AttentionBlock::queries(const Matrix& all) const {
  Matrix own(rows(), shape_.head_dim);
  for (size_t row = own.rows.begin; row < own.rows.end; ++row)
    std::ranges::copy(shape_.head_of(all[row], head_), own[row].begin());
  return own;
}

Matrix AttentionBlock::keys(const Matrix& all) const {
  Matrix own({0, mask_.keys.size()}, shape_.head_dim);
  for (size_t key = 0; key < own.rows.end; ++key)
    std::ranges::copy(shape_.kv_head_of(all[mask_.keys[key]], head_), own[key].begin());
  return own;
}

Matrix AttentionBlock::values(const Matrix& all) const {
  constexpr size_t line = 8;  // keys at a time, so that whole cache lines are written
  const double* source = shape_.value_head_of(all[mask_.keys.front()], head_).data();
  Matrix own({0, shape_.value_dim()}, mask_.keys.size());
  for (size_t first = 0; first < own.cols; first += line) {
    for (size_t i = 0; i < shape_.value_dim(); ++i) {
      for (size_t key = first; key < std::min(first + line, own.cols); ++key)
        own[i][key] = source[(mask_.keys[key] - mask_.keys.front()) * all.cols + i];
    }
  }
  return own;
}

Matrix AttentionBlock::product(const Matrix& left, const Matrix& right) const {
  Matrix out(rows(), right.rows.size());
  products_.multiply(left, right, out);
  return out;
}

Matrix AttentionBlock::scores(const Matrix& queries, const Matrix& keys) const {
  Matrix scores = product(queries, keys);
  const double scale = shape_.scale;
  for (double& score : scores.values) score *= scale;
  if (shape_.cap != 0) {
    for (double& score : scores.values) score = reference::soft_cap(score, shape_.cap);
  }
  for (size_t row = rows().begin; !shape_.slopes.empty() && row < rows().end; ++row) {
    size_t back = seen_by(row).size();
    for (const size_t key : seen_by(row))
      scores[row][key] -= shape_.slopes[head_] * static_cast<double>(--back);
  }
  return scores;
}

Matrix AttentionBlock::probabilities(Matrix scores) const {
  for (size_t row = scores.rows.begin; row < scores.rows.end; ++row)
    masked_softmax(scores[row].data(), times_seen()[row].data(), scores.cols,
                   shape_.sink_of(head_));
  return scores;
}

void AttentionBlock::put_by_column(const Matrix& by_key, Matrix& all) const {
  const size_t width = all.cols / shape_.heads;
  for (size_t row = rows().begin; row < rows().end; ++row) {
    double* next = &all[row][head_ * width + mask_.first_columns[row - rows().begin]];
    const double* own = by_key[row].data();
    for (const size_t key : seen_by(row)) *next++ = own[key];
  }
}

void for_each_block(const AttentionShape& shape, const Call& call,
                    const std::function<void(const AttentionBlock&)>& task) {
  // A block holds several numbers for each pair of a row and a key.
  constexpr size_t most_pairs = size_t{1} << 20;
  const size_t block_rows =
      std::clamp<size_t>(most_pairs / std::max<size_t>(call.timeline.longest(), 1), 8, 96);
  for (RowRange rows{0, call.rows.begin}; rows.end < call.rows.end;) {
    rows = {rows.end, rows.end + 1};
    // The rows of another sequence would bring all their own keys.
    while (rows.end < call.rows.end && rows.size() < block_rows &&
           call.timeline[rows.end].sequence == call.timeline[rows.begin].sequence)
      ++rows.end;
    const BlockMask mask(shape, call, rows);
    call.compute.for_each({0, shape.heads}, [&](size_t head) { task({shape, call, mask, head}); });
  }
}

Matrix attend_in_blocks(const AttentionShape& shape, const Call& call) {
  Matrix y(call.rows, shape.heads * shape.value_dim());
  for_each_block(shape, call, [&](const AttentionBlock& block) {
    const Matrix probs =
        block.probabilities(block.scores(block.queries(call.input(0)), block.keys(call.input(1))));
    const Matrix mixed = block.product(probs, block.values(call.input(2)));
    for (size_t row = mixed.rows.begin; row < mixed.rows.end; ++row)
      std::ranges::copy(mixed[row], &y[row][block.head() * shape.value_dim()]);
  });
  return y;
}

}  // namespace lockstep
