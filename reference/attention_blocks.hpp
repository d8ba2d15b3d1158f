#pragma once

#include "reference/ops.hpp"

// Attention as matrix products, which is how long jobs can afford it.
namespace lockstep::reference {

// One head of some consecutive rows, against the stretch of keys that any of them sees. In its
// matrices, keys count from the start of that stretch.
class AttentionBlock {
 public:
  AttentionBlock(const Attention& op, const Call& call, RowRange rows, size_t head,
                 std::span<const VisibleKeys> visible);

  RowRange rows() const { return rows_; }
  size_t head() const { return head_; }
  const std::vector<size_t>& seen_by(size_t row) const { return visible_[row - rows_.begin].rows; }
  size_t column_of(size_t key) const { return key - keys_.begin; }

  // This head's share of a matrix that is shaped like the op's input.
  Matrix queries(const Matrix& all) const;  // rows x head size
  Matrix keys(const Matrix& all) const;     // keys x head size
  Matrix values(const Matrix& all) const;   // head size x keys

  Matrix by_key() const { return {rows_, keys_.size()}; }
  // Each row of `left` times each row of `right`.
  Matrix product(const Matrix& left, const Matrix& right) const;
  // One for each key that the row sees, from the product of queries and keys.
  std::vector<double> scores_of(size_t row, const Matrix& dots) const;

 private:
  const AttentionShape& shape_;
  const Products& products_;
  RowRange rows_;
  size_t head_;
  std::span<const VisibleKeys> visible_;
  RowRange keys_;
};

void for_each_block(const Attention& op, const Call& call,
                    const std::function<void(const AttentionBlock&)>& task);

// Every value must be finite: those that a row does not see are multiplied by 0.
Matrix attend_in_blocks(const Attention& op, const Call& call);

}  // namespace lockstep::reference
