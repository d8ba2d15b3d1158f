#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "reference/codecs/dequantize.hpp"

namespace lockstep::reference {

class CodedWeight;
struct LowRank;
struct ScaledLevels;

// Gives the exact values of some of a weight's rows, from the tensors that store it.
using Codec = std::function<Matrix(std::span<const Weight> buffers, RowRange rows)>;

// The least and the greatest of some values and 0.
struct ValueRange {
  double low = 0;
  double high = 0;

  void add(double value) {
    low = std::min(low, value);
    high = std::max(high, value);
  }
  double size() const { return std::max(-low, high); }
};

// What a weight is made of, beside its values. It concerns all the rows, also in a part.
struct Makeup {
  std::string tensor = {};      // in the checkpoint; of several, the first
  bool is_that_tensor = false;  // with a row for each of its outputs, in their order
  std::shared_ptr<const ScaledLevels> scaled = {};
  std::shared_ptr<const LowRank> update = {};  // an adapter's, which is in the values
  // How far each value may be from a correct engine's, which has quantised it by itself.
  std::shared_ptr<const CodedWeight> ties = {};
  // Of latent attention: the engine multiplies Q and the result by it, in place of K and V.
  bool is_absorbed = false;
  bool needs_f32_sum = false;  // the engine's own graph forbids its kernels to sum in f16
};

// An [out, in] matrix as a codec and its buffers, so that its scales may lie in other tensors than
// its levels. A vector is one row.
class CodedWeight {
 public:
  CodedWeight() = default;
  CodedWeight(Codec codec, std::vector<Weight> buffers, size_t row_count, size_t col_count)
      : rows(row_count),
        cols(col_count),
        codec_(std::move(codec)),
        buffers_(std::move(buffers)),
        all_rows_(row_count) {}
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

  // Calls use(values) for all the rows, a few at a time.
  template <typename Use>
  void for_each_tile(const Use& use) const {
    constexpr size_t tile = 64;
    for (size_t first = 0; first < rows; first += tile)
      use(decode({first, std::min(first + tile, rows)}));
  }

  // Its rows count from 0 again.
  CodedWeight part(RowRange kept) const {
    CodedWeight cut = *this;
    cut.first_row_ += kept.begin;
    cut.rows = kept.size();
    return cut;
  }
  // The weight that this is a part of, and which part.
  CodedWeight whole() const {
    CodedWeight all = *this;
    all.first_row_ = 0;
    all.rows = all_rows_;
    return all;
  }
  RowRange place() const { return {first_row_, first_row_ + rows}; }

  // Of the whole. It is measured once.
  ValueRange range() const {
    std::call_once(range_->is_measured, [&] {
      whole().for_each_tile([&](const Matrix& tile) {
        for (const double value : tile.values) range_->range.add(value);
      });
    });
    return range_->range;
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
  Makeup makeup;

 private:
  struct Measured {
    std::once_flag is_measured;
    ValueRange range;
  };

  Codec codec_ = nullptr;  // none for one tensor, whose type says how to read it
  std::vector<Weight> buffers_;
  size_t first_row_ = 0;
  size_t all_rows_ = 0;
  std::shared_ptr<Measured> range_ = std::make_shared<Measured>();
};

// The matrix whose rows are decode(rows).
template <typename Decode>
CodedWeight computed(size_t rows, size_t cols, Decode decode) {
  return {[decode = std::move(decode)](std::span<const Weight>, RowRange wanted) {
            return decode(wanted);
          },
          {},
          rows,
          cols};
}

// The matrix whose values are value_at(row, column).
template <typename ValueAt>
CodedWeight tabulated(size_t rows, size_t cols, ValueAt value_at) {
  return computed(rows, cols, [cols, value_at = std::move(value_at)](RowRange wanted) {
    Matrix values(wanted, cols);
    double* next = values.values.data();
    for (size_t row = wanted.begin; row < wanted.end; ++row) {
      for (size_t column = 0; column < cols; ++column) *next++ = value_at(row, column);
    }
    return values;
  });
}

// The same matrix with change(value) in place of each value.
template <typename Change>
CodedWeight transformed(const CodedWeight& weight, Change change) {
  return computed(weight.rows, weight.cols, [weight, change](RowRange wanted) {
    Matrix values = weight.decode(wanted);
    for (double& value : values.values) value = change(value);
    return values;
  });
}

// The matrix that has row source_of(i) of `weight` as its row i.
template <typename SourceOf>
CodedWeight with_rows_from(const CodedWeight& weight, size_t rows, const SourceOf& source_of) {
  return computed(rows, weight.cols, [weight, source_of](RowRange wanted) {
    Matrix values(wanted, weight.cols);
    for (size_t row = wanted.begin; row < wanted.end; ++row)
      std::ranges::copy(weight.row(source_of(row)), values[row].begin());
    return values;
  });
}

// The same matrix with zeros outside these rows and columns.
inline CodedWeight only_within(const CodedWeight& weight, RowRange rows, RowRange columns) {
  return computed(weight.rows, weight.cols, [=](RowRange wanted) {
    Matrix values(wanted, weight.cols);
    const size_t first = std::clamp(rows.begin, wanted.begin, wanted.end);
    const RowRange both{first, std::clamp(rows.end, first, wanted.end)};
    const Matrix all = both.size() > 0 ? weight.decode(both) : Matrix();
    for (size_t row = both.begin; row < both.end; ++row) {
      for (size_t i = columns.begin; i < std::min(columns.end, weight.cols); ++i)
        values[row][i] = all[row][i];
    }
    return values;
  });
}

// The update up × down that an adapter adds to a matrix.
struct LowRank {
  CodedWeight down;  // [rank, in]
  CodedWeight up;    // [out, rank], with the adapter's scale in it
  CodedWeight base;  // the matrix without it
};

}  // namespace lockstep::reference
