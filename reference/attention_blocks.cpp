#include "reference/attention_blocks.hpp"

#include <algorithm>

namespace lockstep::reference {

AttentionBlock::AttentionBlock(const Attention& op, const Call& call, RowRange rows, size_t head,
                               std::span<const VisibleKeys> visible)
    : shape_(op.shape),
      products_(*call.compute.products),
      rows_(rows),
      head_(head),
      visible_(visible),
      keys_{SIZE_MAX, 0} {
  for (const VisibleKeys& seen : visible) {
    const auto [first, last] = std::ranges::minmax(seen.rows);
    keys_ = {std::min(keys_.begin, first), std::max(keys_.end, last + 1)};
  }
}

Matrix AttentionBlock::queries(const Matrix& all) const {
  Matrix own(rows_, shape_.head_dim);
  for (size_t row = rows_.begin; row < rows_.end; ++row)
    std::ranges::copy(shape_.head_of(all[row], head_), own[row].begin());
  return own;
}

Matrix AttentionBlock::keys(const Matrix& all) const {
  Matrix own({0, keys_.size()}, shape_.head_dim);
  for (size_t key = keys_.begin; key < keys_.end; ++key)
    std::ranges::copy(shape_.kv_head_of(all[key], head_), own[column_of(key)].begin());
  return own;
}

Matrix AttentionBlock::values(const Matrix& all) const {
  Matrix own({0, shape_.head_dim}, keys_.size());
  for (size_t key = keys_.begin; key < keys_.end; ++key) {
    const auto value = shape_.kv_head_of(all[key], head_);
    for (size_t i = 0; i < value.size(); ++i) own[i][column_of(key)] = value[i];
  }
  return own;
}

Matrix AttentionBlock::product(const Matrix& left, const Matrix& right) const {
  Matrix out(rows_, right.rows.size());
  products_.multiply(left, right, out);
  return out;
}

std::vector<double> AttentionBlock::scores_of(size_t row, const Matrix& dots) const {
  std::vector<double> scores;
  scores.reserve(seen_by(row).size());
  for (const size_t key : seen_by(row))
    scores.push_back(soft_cap(shape_.scale * dots[row][column_of(key)], shape_.cap));
  return scores;
}

void for_each_block(const Attention& op, const Call& call,
                    const std::function<void(const AttentionBlock&)>& task) {
  constexpr size_t block_rows = 96;
  for (size_t first = call.rows.begin; first < call.rows.end; first += block_rows) {
    const RowRange rows{first, std::min(first + block_rows, call.rows.end)};
    std::vector<VisibleKeys> visible;
    for (size_t row = rows.begin; row < rows.end; ++row)
      visible.push_back(visible_keys(op.shape, call.timeline, row));
    call.compute.for_each({0, op.shape.heads}, [&](size_t head) {
      task({op, call, rows, head, visible});
    });
  }
}

Matrix attend_in_blocks(const Attention& op, const Call& call) {
  Matrix y(call.rows, op.shape.heads * op.shape.head_dim);
  for_each_block(op, call, [&](const AttentionBlock& block) {
    const RowRange rows = block.rows();
    const Matrix dots = block.product(block.queries(call.input(0)), block.keys(call.input(1)));
    Matrix probs = block.by_key();
    for (size_t row = rows.begin; row < rows.end; ++row) {
      const std::vector<double> p = softmax(block.scores_of(row, dots));
      for (size_t j = 0; j < p.size(); ++j)
        probs[row][block.column_of(block.seen_by(row)[j])] += p[j];
    }
    const Matrix mixed = block.product(probs, block.values(call.input(2)));
    for (size_t row = rows.begin; row < rows.end; ++row)
      std::ranges::copy(mixed[row], &y[row][block.head() * op.shape.head_dim]);
  });
  return y;
}

}  // namespace lockstep::reference
