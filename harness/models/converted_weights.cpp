#include "harness/models/converted_weights.hpp"

#include "harness/models/row_finder.hpp"
#include "harness/support/progress.hpp"

namespace lockstep {
namespace {

using reference::CodedWeight;

std::optional<CodedWeight> converted(const CodedWeight& source, RowFinder finder) {
  constexpr size_t rows_at_once = 64;
  std::vector<RowFinder::Place> places;
  WeightFit fit;
  for (size_t first = 0; first < source.rows; first += rows_at_once) {
    throw_if_interrupted();
    const Matrix rows = source.decode({first, std::min(first + rows_at_once, source.rows)});
    for (size_t row = rows.rows.begin; row < rows.rows.end; ++row) {
      const auto place = finder.find(rows[row], fit);
      if (!place) return std::nullopt;
      places.push_back(*place);
    }
  }
  if (!fit.agrees() || fit.is_scaled()) return std::nullopt;
  const std::vector<RowFinder::Place> regular = finder.regular(places);
  const CodedWeight weight = finder.gathered(regular, source.cols);
  for (size_t row = 0; row < source.rows; ++row) {
    if (regular[row] == places[row]) continue;
    WeightFit moved;
    moved.add(source.row(row), WeightType::F32, weight.row(row), *weight.stored_type());
    if (!(moved.ratio() <= WeightFit::row_limit)) return std::nullopt;
  }
  return weight;
}

}  // namespace

std::vector<size_t> take_converted_weights(reference::Graph& graph, const TensorStore& conversion) {
  std::vector<size_t> kept;
  bool has_absorbed_matrix = false;  // since the last attention
  for (size_t index = 0; index < graph.size(); ++index) {
    if (auto* attention = std::get_if<reference::Attention>(&graph[index].op))
      attention->shape.weighs_latent = std::exchange(has_absorbed_matrix, false);
    CodedWeight* weight = reference::large_weights(graph[index].op);
    if (weight == nullptr) continue;
    RowFinder finder(rows_of_width(conversion, graph[index].site.layer, weight->cols));
    if (const auto own = converted(*weight, std::move(finder))) {
      *weight = *own;
      has_absorbed_matrix = has_absorbed_matrix || own->makeup.is_absorbed;
    } else {
      kept.push_back(index);
    }
  }
  return kept;
}

}  // namespace lockstep
