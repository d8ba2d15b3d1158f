#include "harness/models/row_finder.hpp"

#include <fmt/format.h>

#include <numeric>

#include "model/config.hpp"
#include "reference/graph/graph.hpp"

namespace lockstep {

using reference::CodedWeight;

std::vector<double> StoredRows::row(size_t index, Matrix& held) const {
  if (matrix_rows == 0) return reference::dequantize_row(stored, index);
  const size_t first = index / stored.cols * matrix_rows;
  if (held.values.empty() || held.rows.begin != first)
    held = CodedWeight(stored).decode({first, first + matrix_rows});
  std::vector<double> values(matrix_rows);
  for (size_t i = 0; i < matrix_rows; ++i) values[i] = held[first + i][index % stored.cols];
  return values;
}

std::vector<StoredRows> rows_of_width(const TensorStore& store, int layer, size_t cols) {
  std::vector<StoredRows> tensors;
  for (const auto& [name, stored] : store.tensors) {
    // A tower's names start with a letter of its own, as in v.blk.0.
    const bool is_in_layer = layer == no_layer
                                 ? name.find("blk.") == std::string::npos
                                 : name.find(fmt::format("blk.{}.", layer)) != std::string::npos;
    if (!is_in_layer || stored.type == nullptr || stored.shape.size() < 2) continue;
    const size_t rows =
        std::reduce(stored.shape.begin(), stored.shape.end() - 1, size_t{1}, std::multiplies());
    const Weight weight{stored.type->type, rows, stored.shape.back(), stored.data};
    // llama.cpp stores latent attention's keys transposed. Elsewhere it would be a converter's
    // slip.
    const bool is_transposed = name.ends_with("attn_k_b.weight") && stored.shape.size() == 3;
    if (is_transposed ? stored.shape[1] == cols : weight.cols == cols)
      tensors.push_back({name, weight, is_transposed ? cols : 0});
  }
  return tensors;
}

// It tries the row after the last one found, then its neighbours, then each tensor's first row, and
// only then all.
std::optional<RowFinder::Place> RowFinder::find(std::span<const double> values, WeightFit& whole) {
  constexpr size_t neighbours = 256;
  constexpr double largest_error = 0.5;  // of two bits; an unrelated row has 1.4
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
  const auto first_row = [](size_t /*tensor*/) { return RowRange{0, 1}; };
  const auto every_row = [](size_t /*tensor*/) { return RowRange{0, SIZE_MAX}; };
  const bool is_found =
      (last_ && (fits(Place{last_->tensor, last_->row + 1}) || fits(nearest(values, near_last)))) ||
      fits(nearest(values, first_row)) || fits(nearest(values, every_row));
  return is_found ? last_ : std::nullopt;
}

std::vector<RowFinder::Place> RowFinder::regular(std::vector<Place> found) const {
  constexpr size_t largest_head = 1024;
  const size_t count = found.size();
  std::vector<Place> best = found;
  size_t most_kept = count / 2;
  for (size_t tensor = 0; tensor < tensors.size(); ++tensor) {
    // Heads of 2 leave the rows in order.
    for (size_t head = 2; head <= largest_head && tensors[tensor].count() == count; head += 2) {
      if (count % head != 0) continue;
      std::vector<Place> places(count);
      size_t kept = 0;
      for (size_t row = 0; row < count; ++row) {
        places[row] = {tensor, row - row % head + interleaved_index(row % head, head)};
        kept += places[row] == found[row] ? 1U : 0U;
      }
      if (kept == count) return found;
      if (kept > most_kept) std::tie(most_kept, best) = std::pair(kept, std::move(places));
    }
  }
  return best;
}

std::optional<size_t> RowFinder::interleaved_by(const std::vector<Place>& places) const {
  const size_t tensor = places.front().tensor;
  const auto second = std::ranges::find(places, Place{tensor, 1});
  const auto head = 2 * static_cast<size_t>(second - places.begin());
  if (head <= 2 || places.size() != tensors[tensor].count() || places.size() % head != 0)
    return std::nullopt;
  for (size_t row = 0; row < places.size(); ++row) {
    if (places[row] != Place{tensor, row - row % head + interleaved_index(row % head, head)})
      return std::nullopt;
  }
  return head;
}

CodedWeight RowFinder::gathered(std::vector<Place> places, size_t cols) const {
  const auto [tensor, first] = places.front();
  const size_t count = places.size();
  const StoredRows& own = tensors[tensor];
  const auto is_a_jump = [](Place one, Place next) {
    return next != Place{one.tensor, one.row + 1};
  };
  if (own.matrix_rows == 0 && std::ranges::adjacent_find(places, is_a_jump) == places.end())
    return CodedWeight(own.stored).part({first, first + count});
  const auto codec = [from = std::make_shared<std::vector<Place>>(std::move(places)), all = tensors,
                      cols](std::span<const Weight>, RowRange rows) {
    Matrix values(rows, cols);
    std::vector<Matrix> held(all.size());
    for (size_t index = rows.begin; index < rows.end; ++index) {
      const Place place = (*from)[index];
      std::ranges::copy(all[place.tensor].row(place.row, held[place.tensor]),
                        values[index].begin());
    }
    return values;
  };
  CodedWeight weight(codec, {own.stored}, count, cols);
  weight.makeup.is_absorbed = own.matrix_rows > 0;
  return weight;
}

std::optional<RowFinder::Place> RowFinder::nearest(std::span<const double> values,
                                                   const std::function<RowRange(size_t)>& rows_of) {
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

std::vector<double> RowFinder::row_at(Place place) {
  return tensors[place.tensor].row(place.row, held_[place.tensor]);
}

const std::vector<float>& RowFinder::start_of(Place place) {
  constexpr size_t compared_values = 64;
  starts_[place.tensor].resize(tensors[place.tensor].count());
  std::vector<float>& start = starts_[place.tensor][place.row];
  if (start.empty()) {
    const std::vector<double> row = row_at(place);
    start.assign(row.begin(),
                 row.begin() + static_cast<ptrdiff_t>(std::min(row.size(), compared_values)));
  }
  return start;
}

}  // namespace lockstep
