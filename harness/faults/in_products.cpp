#include <algorithm>

#include "harness/faults/faults.hpp"
#include "reference/codecs/dequantize.hpp"

// Faults in projections. Most are a way of misreading the weights.
namespace lockstep::faults {
namespace {

using S = SiteKind;
using Misread = Matrix (*)(const Weight& weight, RowRange rows, double value);

template <Misread Read>
void plant_misread(engine::Op& op, Planting& planting) {
  auto* product = std::get_if<engine::Linear>(&op);
  if (product == nullptr) return;
  const Weight weight = product->weight;
  std::vector<float>& memory = planting.weights[weight.data];
  if (memory.empty()) {
    materialize([&](RowRange rows) { return Read(weight, rows, planting.value); }, {0, weight.rows},
                weight.cols, memory);
  }
  product->weight = {WeightType::F32, weight.rows, weight.cols,
                     std::as_bytes(std::span(memory)).data()};
}

// These faults concern the bytes of one tensor, so a weight that is stored otherwise has none.
Weight tensor_of(const reference::Op& op) {
  return reference::output_weights(op)->as_tensor().value_or(Weight());
}

template <Misread Read>
void suppose_misread(Trial& trial, const Guess& guess, const Clue& /*clue*/) {
  const Weight weight = tensor_of(trial.op);
  if (weight.empty()) return;
  trial.misread = [weight, guess](RowRange rows) { return Read(weight, rows, guess.value); };
}

std::vector<Guess> once_if(bool applies) { return std::vector<Guess>(applies ? 1 : 0); }

Matrix transposed(const Weight& weight, RowRange rows, double /*value*/) {
  const size_t block = info(weight.type).block_values;
  Matrix read(rows, weight.cols);
  for (size_t input = 0; input < weight.cols; ++input) {
    const size_t first = input * weight.rows + rows.begin;
    const size_t lead = first % block;
    const Weight stretch{weight.type, 1, (lead + rows.size() + block - 1) / block * block,
                         weight.data + bytes_for(weight.type, first)};
    const std::vector<double> values = reference::dequantize_row(stretch, 0);
    for (size_t i = 0; i < rows.size(); ++i) read[rows.begin + i][input] = values[lead + i];
  }
  return read;
}

Matrix without_tail(const Weight& weight, RowRange rows, double count) {
  Matrix read = reference::dequantize(weight, rows);
  const auto skipped = static_cast<size_t>(std::abs(count));
  for (size_t row = rows.begin; row < rows.end; ++row) {
    const size_t of_outputs = row + skipped >= weight.rows ? weight.cols : 0;
    std::ranges::fill(read[row].last(count > 0 ? std::min(skipped, weight.cols) : of_outputs), 0);
  }
  return read;
}

// Byte j of a stretch holds values j and j + half, and is taken for 2j and 2j + 1.
size_t nibble_stretch(WeightType type) {
  return info(type).block_values == 32 && info(type).bits <= 5 ? 32 : 0;
}

Matrix neighbouring_nibbles(const Weight& weight, RowRange rows, double /*value*/) {
  const Matrix right = reference::dequantize(weight, rows);
  Matrix read = right;
  const size_t size = nibble_stretch(weight.type);
  for (size_t i = 0; size > 0 && i < read.values.size(); ++i)
    read.values[i - i % size + interleaved_index(i % size, size)] = right.values[i];
  return read;
}

// Where a block keeps its levels, as bytes [begin, end). Zeroing them leaves the zero point alone.
std::optional<RowRange> levels_of(WeightType type) {
  switch (type) {
    case WeightType::Q4_0: return {{2, 18}};
    case WeightType::Q4_1: return {{4, 20}};
    case WeightType::Q5_0: return {{2, 22}};
    case WeightType::Q5_1: return {{4, 24}};
    case WeightType::Q2_K: return {{16, 80}};
    case WeightType::Q3_K: return {{0, 96}};
    case WeightType::Q4_K: return {{16, 144}};
    case WeightType::Q5_K: return {{16, 176}};
    case WeightType::Q6_K: return {{0, 192}};
    default: return {};
  }
}

Matrix without_zero_point(const Weight& weight, RowRange rows, double /*value*/) {
  Matrix read = reference::dequantize(weight, rows);
  const auto levels = levels_of(weight.type);
  if (!levels) return read;
  const auto stored =
      weight.bytes().subspan(rows.begin * weight.row_bytes(), rows.size() * weight.row_bytes());
  std::vector<std::byte> bytes(stored.begin(), stored.end());
  for (size_t block = 0; block < bytes.size(); block += info(weight.type).block_bytes)
    std::fill_n(&bytes[block + levels->begin], levels->size(), std::byte{0});
  const Matrix zero_points = reference::dequantize(
      {weight.type, rows.size(), weight.cols, bytes.data()}, {0, rows.size()});
  for (size_t i = 0; i < read.values.size(); ++i) read.values[i] -= zero_points.values[i];
  return read;
}

const reference::Op& op_at(const reference::Graph& graph, Site site) {
  return std::ranges::find(graph, site, &reference::Node::site)->op;
}

void plant_other_layer(engine::Linear& op, Planting& planting) {
  const auto layers = static_cast<int>(planting.model.config().layers);
  const Site site = planting.site;
  if (site.layer == no_layer || planting.value >= layers) return;
  const int layer = std::isnan(planting.value) ? (site.layer + layers - 1) % layers
                                               : static_cast<int>(planting.value);
  op.weight = tensor_of(op_at(planting.graph, {site.name, layer}));
}

void plant_no_bias(engine::Linear& op, Planting& /*planting*/) { op.bias = {}; }

void plant_tied_head(engine::Linear& op, Planting& planting) {
  if (planting.site.name == S::Logits) op.weight = planting.model.weight({Role::Embedding});
}

}  // namespace

std::vector<Fault> in_products() {
  const std::vector in_layers(projections.begin(), projections.end() - 1);
  return {
      {.name = "weight-transposed",
       .description = "reads an [out, in] matrix as [in, out]",
       .advice = "Look at the product's transpose flags and strides; GGUF lists a shape's axes in "
                 "reverse.",
       .shows_at = "a projection",
       .sites = projections,
       .plant = plant_misread<transposed>,
       .first_site_only = true,
       .suppose = suppose_misread<transposed>},
      {.name = "weight-wrong-layer",
       .description = "uses another layer's matrix",
       .advice = "Look at the layer's offset into the weights, and for names sorted as text.",
       .shows_at = "a projection",
       .sites = in_layers,
       .parameter = {{.name = "layer", .kind = Parameter::Kind::Count, .lowest = 0}},
       .plant = plant_in<engine::Linear, plant_other_layer>,
       .first_site_only = true},
      {.name = "tail-skipped",
       .description = "skips the tail of a product",
       .advice =
           "Look at what follows the vectorised loop, or at a grid size that is rounded down.",
       .shows_at = "a projection",
       .sites = projections,
       .parameter = {{"count", Parameter::Kind::Count, 4}},
       .plant = plant_misread<without_tail>,
       .first_site_only = true},
      {.name = "bias-dropped",
       .description = "forgets the bias",
       .advice = "Look at whether the loader reads the bias tensors.",
       .shows_at = "a projection",
       .sites = projections,
       .plant = plant_in<engine::Linear, plant_no_bias>},
      {.name = "dequant-nibble-order",
       .description = "takes a block's nibbles as neighbours, where they are 16 apart",
       .advice = "In a block of 32, byte j holds value j in its low nibble and value j + 16 in its "
                 "high one.",
       .shows_at = "a projection",
       .sites = projections,
       .plant = plant_misread<neighbouring_nibbles>,
       .first_site_only = true,
       .suppose = suppose_misread<neighbouring_nibbles>,
       .guesses =
           [](const Clue& clue) {
             return once_if(nibble_stretch(tensor_of(clue.node.op).type) > 0);
           }},
      {.name = "dequant-offset",
       .description = "forgets the zero point of quantised weights",
       .advice = "Look at the dequantiser: Q4_0 subtracts 8 from a level, and other types have a "
                 "minimum.",
       .shows_at = "a projection",
       .sites = projections,
       .plant = plant_misread<without_zero_point>,
       .first_site_only = true,
       .suppose = suppose_misread<without_zero_point>,
       .guesses =
           [](const Clue& clue) {
             return once_if(levels_of(tensor_of(clue.node.op).type).has_value());
           }},
      {.name = "head-tied",
       .description = "uses the embedding, though the model has its own output matrix",
       .advice = "Look at how the loader decides that lm_head.weight or output.weight is absent.",
       .shows_at = "logits",
       .sites = {S::Logits},
       .plant = plant_in<engine::Linear, plant_tied_head>},
  };
}

}  // namespace lockstep::faults
