#pragma once

#include <functional>
#include <optional>

#include "reference/codecs/dequantize.hpp"

namespace lockstep::reference {

// Gives the exact values of some of a weight's rows, from the tensors that store it.
using Codec = std::function<Matrix(std::span<const Weight> buffers, RowRange rows)>;

// An [out, in] matrix as a codec and its buffers, so that its scales may lie in other tensors than
// its levels. A vector is one row.
class CodedWeight {
 public:
  CodedWeight() = default;
  CodedWeight(Codec codec, std::vector<Weight> buffers, size_t row_count, size_t col_count)
      : rows(row_count), cols(col_count), codec_(std::move(codec)), buffers_(std::move(buffers)) {}
  // NOLINTNEXTLINE(google-explicit-constructor): most weights are one tensor
  CodedWeight(const Weight& stored) : CodedWeight(nullptr, {stored}, stored.rows, stored.cols) {}

  bool empty() const { return codec_ == nullptr && (buffers_.empty() || buffers_.front().empty()); }

  Matrix decode(RowRange wanted) const {
    const RowRange stored{first_row_ + wanted.begin, first_row_ + wanted.end};
    Matrix values = codec_ != nullptr ? codec_(buffers_, stored) : dequantize(buffers_[0], stored);
    values.rows = wanted;
    return values;
  }
  std::vector<double> row(size_t index) const { return decode({index, index + 1}).values; }

  // Its rows count from 0 again.
  CodedWeight part(RowRange kept) const {
    CodedWeight cut = *this;
    cut.first_row_ += kept.begin;
    cut.rows = kept.size();
    return cut;
  }

  // The one tensor of floats or ggml blocks that holds it, if that is how it is stored.
  std::optional<Weight> as_tensor() const {
    if (codec_ != nullptr || empty()) return std::nullopt;
    return Weight{buffers_[0].type, rows, cols, buffers_[0].row(first_row_).data()};
  }

  // That of its first buffer, if it has any.
  std::optional<WeightType> stored_type() const {
    return buffers_.empty() ? std::nullopt : std::optional(buffers_[0].type);
  }

  size_t rows = 0;
  size_t cols = 0;

 private:
  Codec codec_ = nullptr;  // none for one tensor, whose type says how to read it
  std::vector<Weight> buffers_;
  size_t first_row_ = 0;
};

}  // namespace lockstep::reference
