#pragma once

#include "reference/ops/attention.hpp"

// Attention as matrix products, which is how long jobs can afford it.
namespace lockstep {

using reference::AttentionShape;
using reference::Call;

// Some consecutive rows, and the keys that any of them sees. In all the matrices here, a key is an
// index into that list.
struct BlockMask {
  BlockMask(const AttentionShape& shape, const Call& call, RowRange rows);

  std::vector<size_t> keys;               // their rows, in rising order
  std::vector<std::vector<size_t>> seen;  // by row of the block
  std::vector<size_t> first_columns;      // by row of the block, as VisibleKeys has them
  Matrix times_seen;                      // by row and key; a faulty mask may list a key twice
};

// One head of such a block.
class AttentionBlock {
 public:
  AttentionBlock(const AttentionShape& shape, const Call& call, const BlockMask& mask, size_t head);

  RowRange rows() const { return mask_.times_seen.rows; }
  size_t head() const { return head_; }
  const std::vector<size_t>& seen_by(size_t row) const { return mask_.seen[row - rows().begin]; }
  const Matrix& times_seen() const { return mask_.times_seen; }

  // This head's share of a matrix that is shaped like the op's input.
  Matrix queries(const Matrix& all) const;  // rows x head size
  Matrix keys(const Matrix& all) const;     // keys x head size
  Matrix values(const Matrix& all) const;   // head size x keys

  // Each row of `left` times each row of `right`.
  Matrix product(const Matrix& left, const Matrix& right) const;
  Matrix scores(const Matrix& queries, const Matrix& keys) const;
  // 0 for a key that is not seen.
  Matrix probabilities(Matrix scores) const;
  // From values by row and key to this head's columns of a matrix that is shaped like the scores.
  void put_by_column(const Matrix& by_key, Matrix& all) const;

 private:
  const AttentionShape& shape_;
  const reference::Products& products_;
  const BlockMask& mask_;
  size_t head_;
};

void for_each_block(const AttentionShape& shape, const Call& call,
                    const std::function<void(const AttentionBlock&)>& task);

// Every value must be finite: those that a row does not see are multiplied by 0.
Matrix attend_in_blocks(const AttentionShape& shape, const Call& call);

}  // namespace lockstep
