#include "harness/inject/planting.hpp"

#include "base/named.hpp"
#include "harness/causes/misread_weights.hpp"
#include "harness/causes/narrow_types.hpp"
#include "harness/replay/trial.hpp"
#include "reference/codecs/dequantize.hpp"

namespace lockstep {
namespace {

void repeat_token(const Feeding& feeding) {
  if (feeding.row.position == feeding.value) feeding.row.token = feeding.previous;
}

void drop_first(const Feeding& feeding) { feeding.row.token = feeding.next; }

void double_first(const Feeding& feeding) {
  if (feeding.row.position > 0) feeding.row.token = feeding.previous;
}

void plant_embed_scale(engine::Embed& op, Planting& planting) {
  op.scale = static_cast<float>(planting.value);
}

void plant_eps(engine::RmsNorm& op, Planting& planting) {
  op.eps = static_cast<float>(planting.value);
}

void plant_gain_offset(engine::RmsNorm& op, Planting& /*planting*/) {
  op.gain_offset = 1 - op.gain_offset;
}

void plant_skipped_norm(engine::RmsNorm& op, Planting& planting) {
  if (planting.site.name != SiteKind::QNorm && planting.site.name != SiteKind::KNorm) return;
  planting.then_change(op.out, [input = planting.read(op.in)](Matrix& out) { out = input; });
}

void plant_swapped_gate(engine::GatedActivation& op, Planting& /*planting*/) {
  std::swap(op.gate, op.up);
}

// The choices follow Activation, and end in one that no supported model has.
constexpr double relu = 3;

void gate_by_relu(const Matrix& gate, const Matrix& up, Matrix& out) {
  for (size_t row = out.rows.begin; row < out.rows.end; ++row) {
    for (size_t i = 0; i < out.cols; ++i) out[row][i] = std::max(gate[row][i], 0.0) * up[row][i];
  }
}

void plant_activation(engine::GatedActivation& op, Planting& planting) {
  if (planting.value == relu) {
    planting.then_change(op.out, [gate = planting.read(op.gate), up = planting.read(op.up)](
                                     Matrix& out) { gate_by_relu(gate, up, out); });
  } else if (std::isnan(planting.value)) {
    op.kind = op.kind == Activation::Silu ? Activation::Gelu : Activation::Silu;
  } else {
    op.kind = static_cast<Activation>(planting.value);
  }
}

void plant_normed_residual(engine::Add& op, Planting& planting) { op.a = planting.normed; }

void plant_misreading(engine::Linear& op, Planting& planting, const Misreading& read) {
  const Weight weight = op.weight;
  std::vector<float>& memory = planting.weights[weight.data];
  if (memory.empty()) materialize(read, {0, weight.rows}, weight.cols, memory);
  op.weight = {WeightType::F32, weight.rows, weight.cols, std::as_bytes(std::span(memory)).data()};
}

template <Matrix (*Read)(const Weight&, RowRange)>
void plant_misread(engine::Linear& op, Planting& planting) {
  plant_misreading(op, planting, std::bind_front(Read, op.weight));
}

// A negative count is of outputs, and a positive one of inputs.
Matrix without_tail(const Weight& weight, RowRange rows, double count) {
  Matrix read = reference::dequantize(weight, rows);
  const auto skipped = static_cast<size_t>(std::abs(count));
  for (size_t row = rows.begin; row < rows.end; ++row) {
    const size_t of_outputs = row + skipped >= weight.rows ? weight.cols : 0;
    std::ranges::fill(read[row].last(count > 0 ? std::min(skipped, weight.cols) : of_outputs), 0);
  }
  return read;
}

void plant_tail(engine::Linear& op, Planting& planting) {
  plant_misreading(op, planting,
                   [&](RowRange rows) { return without_tail(op.weight, rows, planting.value); });
}

void plant_other_layer(engine::Linear& op, Planting& planting) {
  const auto layers = static_cast<int>(planting.model.config().layers);
  const Site site = planting.site;
  if (site.layer == no_layer || planting.value >= layers) return;
  const int layer = std::isnan(planting.value) ? (site.layer + layers - 1) % layers
                                               : static_cast<int>(planting.value);
  const auto other =
      std::ranges::find(planting.graph, Site{site.name, layer}, &reference::Node::site);
  op.weight = reference::output_weights(other->op)->as_tensor().value();
}

void plant_no_bias(engine::Linear& op, Planting& /*planting*/) { op.bias = {}; }

void plant_tied_head(engine::Linear& op, Planting& planting) {
  if (planting.site.name == SiteKind::Logits) op.weight = planting.model.weight({Role::Embedding});
}

std::optional<engine::Rows> result_of(const engine::Op& op) {
  return std::visit(
      [](const auto& one) -> std::optional<engine::Rows> {
        if constexpr (requires { one.out; }) return one.out;
        return {};
      },
      op);
}

void plant_overflow(engine::Op& op, Planting& planting) {
  if (const auto* norm = std::get_if<engine::RmsNorm>(&op)) {
    planting.then_change(norm->out,
                         [input = planting.read(norm->in), width = norm->gain.cols](Matrix& out) {
                           overflow_squares(input, width, true, out);
                         });
  } else if (const auto result = result_of(op)) {
    planting.then_change(*result, [](Matrix& out) { overflow_result(out, INFINITY); });
  }
}

void plant_coarse(engine::Op& op, Planting& planting) {
  const auto is_coarser = [&](const NarrowType& type) {
    return type.roundoff > info(planting.precision).roundoff;
  };
  const NarrowType& type = std::isnan(planting.value)
                               ? *std::ranges::find_if(narrow_types, is_coarser)
                               : narrow_types.at(static_cast<size_t>(planting.value));
  const auto* product = std::get_if<engine::Linear>(&op);
  if (const auto* store = std::get_if<engine::Store>(&op)) {
    planting.write(store->in, type.round(planting.read(store->in)));
  } else if (product != nullptr && type.roundoff == 0) {
    const Matrix input = planting.read(product->in);
    planting.write(product->in, type.round(input));
    planting.then_change(product->in, [input](Matrix& in) { in = input; });
  } else if (const auto result = result_of(op);
             result && !std::holds_alternative<engine::Attention>(op)) {
    planting.then_change(*result, [&type](Matrix& out) { out = type.round(out); });
  }
}

constexpr auto planters = std::to_array<Planter>({
    {.name = "token-repeated", .misfeed = repeat_token},
    {.name = "bos-missing", .needs = Needs::Bos, .misfeed = drop_first},
    {.name = "bos-doubled", .needs = Needs::Bos, .misfeed = double_first},
    {.name = "sampled-wrong-row", .needs = Needs::Samples},
    {"embed-scale", plant_in<engine::Embed, plant_embed_scale>},
    {"norm-eps", plant_in<engine::RmsNorm, plant_eps>},
    {"norm-gain-offset", plant_in<engine::RmsNorm, plant_gain_offset>},
    {"qk-norm-skipped", plant_in<engine::RmsNorm, plant_skipped_norm>},
    {"gate-up-swapped", plant_in<engine::GatedActivation, plant_swapped_gate>},
    {"activation-kind", plant_in<engine::GatedActivation, plant_activation>},
    {"residual-normed", plant_in<engine::Add, plant_normed_residual>},
    {"weight-transposed", plant_in<engine::Linear, plant_misread<read_transposed>>, true},
    {"weight-wrong-layer", plant_in<engine::Linear, plant_other_layer>, true},
    {"tail-skipped", plant_in<engine::Linear, plant_tail>, true},
    {"bias-dropped", plant_in<engine::Linear, plant_no_bias>},
    {"dequant-nibble-order", plant_in<engine::Linear, plant_misread<read_nibbles_as_neighbours>>,
     true},
    {"dequant-offset", plant_in<engine::Linear, plant_misread<read_without_zero_point>>, true},
    {"head-tied", plant_in<engine::Linear, plant_tied_head>},
    {"fp16-overflow", plant_overflow},
    {"precision-lower", plant_coarse, true},
});

}  // namespace

const Planter* find_planter(std::string_view fault) {
  const Planter* found = find_named(planters, fault);
  return found != nullptr ? found : find_named(planters_in_attention(), fault);
}

}  // namespace lockstep
