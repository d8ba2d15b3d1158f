#pragma once

#include <functional>

#include "harness/models/weight_fit.hpp"
#include "model/tensor_store.hpp"
#include "reference/codecs/coded_weight.hpp"

namespace lockstep {

// The rows of a GGUF file's tensor or, for a stack of matrices that are transposed, their columns.
struct StoredRows {
  std::string name;
  Weight stored;
  size_t matrix_rows = 0;  // of each of the stack's matrices; 0 unless they are transposed

  size_t count() const {
    return matrix_rows == 0 ? stored.rows : stored.rows / matrix_rows * stored.cols;
  }
  // `held` keeps the matrix that was last decoded.
  std::vector<double> row(size_t index, Matrix& held) const;
};

// A GGUF file's tensors of this layer, or of none, that have rows of this width.
std::vector<StoredRows> rows_of_width(const TensorStore& store, int layer, size_t cols);

// Converters rename, stack, split and reorder a matrix's rows, so they are found by value.
class RowFinder {
 public:
  struct Place {
    size_t tensor = 0;
    size_t row = 0;

    auto operator<=>(const Place&) const = default;
  };

  explicit RowFinder(std::vector<StoredRows> all)
      : tensors(std::move(all)), held_(tensors.size()), starts_(tensors.size()) {}

  // A row that has these values within the rounding of its type. Its fit is added to `whole`.
  std::optional<Place> find(std::span<const double> values, WeightFit& whole);
  // Trained rows may be alike within their rounding, and so be found in each other's places. If
  // most of these are a whole tensor's, in order or with each head's halves interleaved, all are.
  std::vector<Place> regular(std::vector<Place> found) const;
  // The size of a head, if these are a whole tensor's rows with each head's halves interleaved.
  std::optional<size_t> interleaved_by(const std::vector<Place>& places) const;
  // The matrix of these rows.
  reference::CodedWeight gathered(std::vector<Place> places, size_t cols) const;

  const std::vector<StoredRows> tensors;

 private:
  std::optional<Place> nearest(std::span<const double> values,
                               const std::function<RowRange(size_t tensor)>& rows_of);
  std::vector<double> row_at(Place place);
  const std::vector<float>& start_of(Place place);

  std::optional<Place> last_;
  std::vector<Matrix> held_;                             // by tensor
  std::vector<std::vector<std::vector<float>>> starts_;  // by tensor and row
};

}  // namespace lockstep
