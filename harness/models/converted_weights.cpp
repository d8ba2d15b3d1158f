#include "harness/models/converted_weights.hpp"

#include <fmt/format.h>

#include <numeric>

#include "harness/conversion/fit.hpp"
#include "harness/support/progress.hpp"

namespace lockstep {
namespace {

using reference::CodedWeight;

struct Place {
  size_t tensor = 0;
  size_t row = 0;
};

// The rows of a stored tensor or, if it is a stack of matrices that are transposed, their columns.
struct StoredRows {
  Weight stored;
  size_t matrix_rows = 0;  // of each of the stack's matrices; 0 unless they are transposed

  size_t count() const {
    return matrix_rows == 0 ? stored.rows : stored.rows / matrix_rows * stored.cols;
  }

  // `held` keeps the matrix that was last decoded.
  std::vector<double> row(size_t index, Matrix& held) const {
    if (matrix_rows == 0) return reference::dequantize_row(stored, index);
    const size_t first = index / stored.cols * matrix_rows;
    if (held.values.empty() || held.rows.begin != first)
      held = CodedWeight(stored).decode({first, first + matrix_rows});
    std::vector<double> values(matrix_rows);
    for (size_t i = 0; i < matrix_rows; ++i) values[i] = held[first + i][index % stored.cols];
    return values;
  }
};

// The rows of a layer's tensors that have a given width. Converters rename, stack, split and
// reorder them, so they are found by value.
class RowFinder {
 public:
  RowFinder(const TensorStore& store, int layer, size_t cols) {
    for (const auto& [name, stored] : store.tensors) {
      const bool is_in_layer = layer == no_layer ? !name.starts_with("blk.")
                                                 : name.starts_with(fmt::format("blk.{}.", layer));
      if (!is_in_layer || stored.type == nullptr || stored.shape.size() < 2) continue;
      const size_t rows =
          std::reduce(stored.shape.begin(), stored.shape.end() - 1, size_t{1}, std::multiplies());
      const Weight weight{stored.type->type, rows, stored.shape.back(), stored.data};
      if (weight.cols == cols) tensors.push_back({weight});
      // llama.cpp stores latent attention's keys so. Elsewhere it would be a converter's slip.
      if (name.ends_with("attn_k_b.weight") && stored.shape.size() == 3 && stored.shape[1] == cols)
        tensors.push_back({weight, cols});
    }
    held_.resize(tensors.size());
  }

  // It tries the row after the last one found, then its neighbours, then each tensor's first row,
  // and only then all.
  std::optional<Place> find(std::span<const double> values, WeightFit& whole) {
    constexpr size_t neighbours = 256;
    const auto fits = [&](std::optional<Place> place) {
      if (!place || place->row >= tensors[place->tensor].count()) return false;
      WeightFit fit;
      fit.add(values, WeightType::F32, row_at(*place), tensors[place->tensor].stored.type);
      const bool is_near =
          fit.ratio() <= WeightFit::row_limit && fit.relative_error() <= largest_error;
      if (!fit.agrees() && !is_near) return false;
      whole.add(fit);
      last_ = place;
      return true;
    };
    const auto near_last = [&](size_t tensor) {
      if (tensor != last_->tensor) return RowRange();
      return RowRange{last_->row - std::min(last_->row, neighbours), last_->row + neighbours};
    };
    const bool is_found = (last_ && (fits(Place{last_->tensor, last_->row + 1}) ||
                                     fits(nearest(values, near_last)))) ||
                          fits(nearest(values,
                                       [](size_t) {
                                         return RowRange{0, 1};
                                       })) ||
                          fits(nearest(values, [](size_t) {
                            return RowRange{0, SIZE_MAX};
                          }));
    return is_found ? last_ : std::nullopt;
  }

  std::vector<StoredRows> tensors;

 private:
  static constexpr double largest_error = 0.5;  // of two bits; an unrelated row has 1.4
  static constexpr size_t compared_values = 64;

  template <typename RowsOf>
  std::optional<Place> nearest(std::span<const double> values, const RowsOf& rows_of) {
    std::optional<Place> best;
    double least = HUGE_VAL;
    for (size_t tensor = 0; tensor < tensors.size(); ++tensor) {
      const RowRange rows = rows_of(tensor);
      for (size_t row = rows.begin; row < std::min(rows.end, tensors[tensor].count()); ++row) {
        const std::vector<float>& start = start_of({tensor, row});
        double error = 0;
        for (size_t i = 0; i < start.size(); ++i) error += std::pow(start[i] - values[i], 2);
        if (error < least) std::tie(least, best) = std::pair(error, Place{tensor, row});
      }
    }
    return best;
  }

  std::vector<double> row_at(Place place) {
    return tensors[place.tensor].row(place.row, held_[place.tensor]);
  }

  const std::vector<float>& start_of(Place place) {
    starts_.resize(tensors.size());
    starts_[place.tensor].resize(tensors[place.tensor].count());
    std::vector<float>& start = starts_[place.tensor][place.row];
    if (start.empty()) {
      const std::vector<double> row = row_at(place);
      start.assign(row.begin(),
                   row.begin() + static_cast<ptrdiff_t>(std::min(row.size(), compared_values)));
    }
    return start;
  }

  std::optional<Place> last_;
  std::vector<Matrix> held_;                             // by tensor
  std::vector<std::vector<std::vector<float>>> starts_;  // by tensor and row
};

std::optional<CodedWeight> converted(const CodedWeight& source, RowFinder finder) {
  constexpr size_t rows_at_once = 64;
  auto places = std::make_shared<std::vector<Place>>();
  WeightFit fit;
  bool is_one_stretch = true;
  for (size_t first = 0; first < source.rows; first += rows_at_once) {
    throw_if_interrupted();
    const Matrix rows = source.decode({first, std::min(first + rows_at_once, source.rows)});
    for (size_t row = rows.rows.begin; row < rows.rows.end; ++row) {
      const auto place = finder.find(rows[row], fit);
      if (!place) return std::nullopt;
      places->push_back(*place);
      is_one_stretch = is_one_stretch && place->tensor == places->front().tensor &&
                       place->row == places->front().row + row;
    }
  }
  if (!fit.agrees() || fit.is_scaled()) return std::nullopt;
  const auto [tensor, row] = places->front();
  const auto [stored, matrix_rows] = finder.tensors[tensor];
  if (is_one_stretch && matrix_rows == 0) return CodedWeight(stored).part({row, row + source.rows});
  const auto codec = [places, tensors = finder.tensors, cols = source.cols](std::span<const Weight>,
                                                                            RowRange rows) {
    Matrix values(rows, cols);
    std::vector<Matrix> held(tensors.size());
    for (size_t index = rows.begin; index < rows.end; ++index) {
      const Place place = (*places)[index];
      std::ranges::copy(tensors[place.tensor].row(place.row, held[place.tensor]),
                        values[index].begin());
    }
    return values;
  };
  CodedWeight weight(codec, {stored}, source.rows, source.cols);
  weight.makeup.is_absorbed = matrix_rows > 0;
  return weight;
}

}  // namespace

std::vector<size_t> take_converted_weights(reference::Graph& graph, const TensorStore& conversion) {
  std::vector<size_t> kept;
  for (size_t index = 0; index < graph.size(); ++index) {
    CodedWeight* weight = reference::large_weights(graph[index].op);
    if (weight == nullptr) continue;
    if (const auto own = converted(*weight, {conversion, graph[index].site.layer, weight->cols})) {
      *weight = *own;
    } else {
      kept.push_back(index);
    }
  }
  return kept;
}

}  // namespace lockstep
