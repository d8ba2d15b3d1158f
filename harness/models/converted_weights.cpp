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

// The rows of a layer's tensors that have a given width. Converters rename, stack, split and
// reorder them, so they are found by value.
class RowFinder {
 public:
  RowFinder(const TensorStore& store, int layer, size_t cols) {
    for (const auto& [name, stored] : store.tensors) {
      const bool is_in_layer = layer == no_layer ? !name.starts_with("blk.")
                                                 : name.starts_with(fmt::format("blk.{}.", layer));
      if (!is_in_layer || stored.type == nullptr || stored.shape.size() < 2 ||
          stored.shape.back() != cols)
        continue;
      const size_t rows =
          std::reduce(stored.shape.begin(), stored.shape.end() - 1, size_t{1}, std::multiplies());
      tensors.push_back({stored.type->type, rows, cols, stored.data});
    }
  }

  // It tries the row after the last one found, then its neighbours, then each tensor's first row,
  // and only then all.
  std::optional<Place> find(std::span<const double> values, WeightFit& whole) {
    constexpr size_t neighbours = 256;
    const auto fits = [&](std::optional<Place> place) {
      if (!place || place->row >= tensors[place->tensor].rows) return false;
      const Weight& tensor = tensors[place->tensor];
      WeightFit fit;
      fit.add(values, WeightType::F32, reference::dequantize_row(tensor, place->row), tensor.type);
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

  std::vector<Weight> tensors;

 private:
  static constexpr double largest_error = 0.5;  // of two bits; an unrelated row has 1.4
  static constexpr size_t compared_values = 64;

  template <typename RowsOf>
  std::optional<Place> nearest(std::span<const double> values, const RowsOf& rows_of) {
    std::optional<Place> best;
    double least = HUGE_VAL;
    for (size_t tensor = 0; tensor < tensors.size(); ++tensor) {
      const RowRange rows = rows_of(tensor);
      for (size_t row = rows.begin; row < std::min(rows.end, tensors[tensor].rows); ++row) {
        const std::vector<float>& start = start_of({tensor, row});
        double error = 0;
        for (size_t i = 0; i < start.size(); ++i) error += std::pow(start[i] - values[i], 2);
        if (error < least) std::tie(least, best) = std::pair(error, Place{tensor, row});
      }
    }
    return best;
  }

  const std::vector<float>& start_of(Place place) {
    starts_.resize(tensors.size());
    starts_[place.tensor].resize(tensors[place.tensor].rows);
    std::vector<float>& start = starts_[place.tensor][place.row];
    if (start.empty()) {
      const std::vector<double> row = reference::dequantize_row(tensors[place.tensor], place.row);
      start.assign(row.begin(),
                   row.begin() + static_cast<ptrdiff_t>(std::min(row.size(), compared_values)));
    }
    return start;
  }

  std::optional<Place> last_;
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
  if (is_one_stretch) return CodedWeight(finder.tensors[tensor]).part({row, row + source.rows});
  const auto codec = [places, tensors = finder.tensors](std::span<const Weight>, RowRange rows) {
    Matrix values(rows, tensors.front().cols);
    for (size_t index = rows.begin; index < rows.end; ++index) {
      const Place place = (*places)[index];
      std::ranges::copy(reference::dequantize_row(tensors[place.tensor], place.row),
                        values[index].begin());
    }
    return values;
  };
  return CodedWeight(codec, {finder.tensors[tensor]}, source.rows, source.cols);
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
