#include "harness/models/converted_weights.hpp"

#include "base/progress.hpp"
#include "harness/models/row_finder.hpp"
#include "reference/programs/sketch.hpp"

namespace lockstep {
namespace {

using reference::CodedWeight;
using reference::Graph;
using Places = std::vector<RowFinder::Place>;

std::optional<Places> places_of(const CodedWeight& source, RowFinder& finder) {
  constexpr size_t rows_at_once = 64;
  Places places;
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
  const Places regular = finder.regular(places);
  const CodedWeight weight = finder.gathered(regular, source.cols);
  for (size_t row = 0; row < source.rows; ++row) {
    if (regular[row] == places[row]) continue;
    WeightFit moved;
    moved.add(source.row(row), WeightType::F32, weight.row(row), *weight.stored_type());
    if (!(moved.ratio() <= WeightFit::row_limit)) return std::nullopt;
  }
  return regular;
}

// Gives the last node, a product, the order in which the engine computes its outputs, so that the
// engine's tensor can be paired with it. A new node then puts each head's halves back.
void add_reordering(Graph& graph, const Weight& stored, size_t head_dim) {
  const size_t half = head_dim / 2;
  *reference::output_weights(graph.back().op) = stored;
  if (CodedWeight& biases = *reference::bias_of(graph.back().op); !biases.empty()) {
    biases = reference::tabulated(1, stored.rows,
                                  [bias = biases.row(0), head_dim, half](size_t /*row*/, size_t i) {
                                    return bias[i - i % head_dim + i % head_dim / 2 + i % 2 * half];
                                  });
  }
  const reference::Node& own = graph.back();
  reference::Sketch sketch;
  const auto halves = sketch.input(graph.size() - 1, stored.rows, own.type.dtype,
                                   {0, {half, 2, stored.rows / head_dim, 1}, {2, 1, head_dim, 0}});
  graph.push_back(
      {.site = {SiteName(fmt::format("node {} in halves", graph.size())), own.site.layer},
       .op = reference::RowProgram{std::move(sketch).finish(halves, own.type.dtype, "\"halves\"")},
       .inputs = {graph.size() - 1},
       .type = own.type,
       .is_site = false});
}

}  // namespace

std::vector<size_t> take_converted_weights(Graph& graph, const TensorStore& conversion) {
  std::vector<size_t> kept;
  std::vector<size_t> new_index;
  bool has_absorbed_matrix = false;  // since the last attention
  for (reference::Node& from_source : std::exchange(graph, {})) {
    reference::Node& node = graph.emplace_back(std::move(from_source));
    for (size_t& input : node.inputs) input = new_index[input];
    if (node.order_of) node.order_of = new_index[*node.order_of];
    if (auto* attention = reference::attention_shape(node.op))
      attention->weighs_latent = std::exchange(has_absorbed_matrix, false);
    if (CodedWeight* weight = reference::large_weights(node.op)) {
      RowFinder finder(rows_of_width(conversion, node.site.layer, weight->cols));
      const std::optional<Places> places = places_of(*weight, finder);
      const auto head_dim = places ? finder.interleaved_by(*places) : std::nullopt;
      // Replay reorders the columns of a built-in site by itself.
      if (head_dim && reference::bias_of(node.op) != nullptr &&
          node.site.layout() != SiteLayout::RotaryHeads) {
        add_reordering(graph, finder.tensors[places->front().tensor].stored, *head_dim);
      } else if (places) {
        *weight = finder.gathered(*places, weight->cols);
        has_absorbed_matrix = has_absorbed_matrix || weight->makeup.is_absorbed;
      } else {
        kept.push_back(graph.size() - 1);
      }
    }
    new_index.push_back(graph.size() - 1);
  }
  return kept;
}

}  // namespace lockstep
