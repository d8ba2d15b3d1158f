#include <numbers>

#include "reference/import/ggml/importer.hpp"

namespace lockstep::reference::ggml {
namespace {

using Kind = Value::Kind;

// `x` has a stretch for each id.
Value indexed_product(Importer& in, const Operand& weight, size_t x, size_t ids) {
  const IndexedLinear op{in.matrix_of(weight), weight.view.shape[1]};
  const size_t slots = in.width_of(ids);
  Importer::require(in.width_of(x) == slots * op.matrices.cols &&
                    View::dense(in.entry().shape).size() == slots * op.outputs);
  return {Kind::Rows, in.add(op, {x, ids}, in.entry().shape)};
}

std::optional<Value> product(Importer& in) {
  const Operand weight = in.source(0);
  const Operand x = in.source(1);
  const CodedWeight matrix = in.matrix_of(weight);
  const size_t slots = x.view.size() / x.view.shape[0];
  if (slots == 1) {
    Importer::require(x.view.size() == matrix.cols &&
                      View::dense(in.entry().shape).size() == matrix.rows);
    return Value{Kind::Rows, in.add(Linear{matrix}, {in.node_of(x)}, in.entry().shape)};
  }
  // Each head has a matrix of its own, or shares one with its neighbours.
  constexpr size_t most_slots = 1 << 16;
  const Extents& own = x.view.shape;
  const Extents& stored = weight.view.shape;
  Importer::require(slots <= most_slots && own[2] % stored[2] == 0 && own[3] % stored[3] == 0);
  std::vector<double> numbers;
  for (size_t slot = 0; slot < slots; ++slot) {
    const size_t inner = slot / own[1] % own[2] / (own[2] / stored[2]);
    const size_t outer = slot / own[1] / own[2] / (own[3] / stored[3]);
    numbers.push_back(static_cast<double>(outer * stored[2] + inner));
  }
  Sketch sketch;
  const auto ids = sketch.values(numbers, View::dense({slots, 1, 1, 1}));
  const size_t of_x = in.node_of(x);
  return indexed_product(in, weight, of_x, in.add(std::move(sketch), ids, Dtype::Integer));
}

std::optional<Value> product_of_experts(Importer& in) {
  const size_t ids = in.node_of(in.source(2));
  Operand x = in.source(1);
  if (x.view.shape[1] == 1) {
    x.view.shape[1] = in.width_of(ids);
    x.view.strides[1] = 0;
  }
  return indexed_product(in, in.source(0), in.node_of(x), ids);
}

std::optional<Value> look_up(Importer& in) {
  const Operand table = in.source(0);
  const Operand ids = in.source(1);
  // llama.cpp picks the rows whose logits are wanted, which here is every one.
  if (table.value.kind == Kind::Rows && ids.value.kind == Kind::Input) {
    if (table.view.size() != View::dense(in.entry().shape).size())
      throw NotKnown("a look-up of rows by an input");
    return Value{Kind::Rows, in.node_of(table)};
  }
  if (table.value.kind == Kind::Input && ids.value.kind == Kind::Input &&
      in.entries[table.value.index].holds == "positions")
    return table.value;
  if (table.value.kind != Kind::Weight) return std::nullopt;
  const Lookup op{in.matrix_of(table)};
  Importer::require(View::dense(in.entry().shape).size() == ids.view.size() * op.table.cols);
  return Value{Kind::Rows, in.add(op, {in.node_of(ids)}, in.entry().shape)};
}

// With four positions for each token, text has the last at 0 and the others equal.
bool turns_for_text(const Entry& rope, size_t pair) {
  constexpr int32_t has_sections = 8;
  constexpr int32_t interleaves_sections = 40;
  if ((rope.integer(2) & has_sections) == 0) return true;
  std::array<size_t, 4> sizes{};
  for (size_t i = 0; i < sizes.size(); ++i) sizes[i] = static_cast<uint16_t>(rope.integer(11 + i));
  const size_t of_text = sizes[0] + sizes[1] + sizes[2];
  Importer::require(of_text > 0);
  const size_t place = pair % (of_text + sizes[3]);
  return rope.integer(2) == interleaves_sections ? place < 3 * sizes[place % 3] : place < of_text;
}

// YaRN: the share of a pair's frequency that is left unscaled.
double unscaled_share(const Entry& rope, size_t pair) {
  const auto columns = static_cast<double>(rope.integer(1));
  const auto pair_that_turns = [&](double times) {
    return columns / 2 * std::log(rope.integer(4) / (2 * std::numbers::pi * times)) /
           std::log(rope.real(5));
  };
  const double first = pair_that_turns(rope.real(9));
  const double last = pair_that_turns(rope.real(10));
  const bool rounds_bounds = rope.integer(3) == 0;
  const double low = std::max(0.0, rounds_bounds ? std::floor(first) : first);
  const double high = std::min(columns - 1, rounds_bounds ? std::ceil(last) : last);
  const double along = (static_cast<double>(pair) - low) / std::max(0.001, high - low);
  return rope.real(7) * (1 - std::clamp(along, 0.0, 1.0));
}

std::optional<Value> rope(Importer& in) {
  constexpr int32_t for_images = 24;
  const Entry& entry = in.entry();
  if (entry.integer(2) == for_images) throw NotKnown("RoPE for images");
  if (in.has_source(1)) {
    const Value positions = in.source(1).value;
    if (positions.kind != Kind::Input || in.entries[positions.index].holds == "unknown")
      throw NotKnown("RoPE by other positions than the tokens'");
  }
  const auto pairs = static_cast<size_t>(entry.integer(1)) / 2;
  const size_t first_column = static_cast<uint32_t>(entry.integer(15));
  Importer::require(pairs <= entry.shape[0] / 2 && first_column + 2 * pairs <= entry.shape[0] &&
                    in.source(0).view.shape == entry.shape);
  const std::vector<double> divisors =
      in.has_source(2) ? in.matrix_of(in.source(2)).row(0) : std::vector<double>(pairs, 1);
  Importer::require(divisors.size() >= pairs);
  const double scale = entry.real(6);
  const bool is_yarn = entry.real(7) != 0;
  Rope op{.frequencies = {},
          .head_dim = entry.shape[0],
          .pairing = entry.integer(2) == 0 ? QkOrder::Interleaved : QkOrder::Halves,
          .magnitude = entry.real(8) * (is_yarn ? 1 - 0.1 * std::log(scale) : 1),
          .first_column = first_column};
  for (size_t pair = 0; pair < pairs; ++pair) {
    const double plain =
        std::pow(entry.real(5), -static_cast<double>(pair) / static_cast<double>(pairs)) /
        divisors[pair];
    const double scaled =
        std::lerp(scale * plain, plain, is_yarn ? unscaled_share(entry, pair) : 0);
    op.frequencies.push_back(turns_for_text(entry, pair) ? scaled : 0);
  }
  return Value{Kind::Rows, in.add(op, {in.node_of(in.source(0))}, entry.shape)};
}

Value activated(Importer& in, Activation kind, size_t gate, size_t up) {
  Importer::require(in.width_of(gate) == in.width_of(up) &&
                    in.width_of(gate) == View::dense(in.entry().shape).size());
  return {Kind::Rows, in.add(GatedActivation{kind}, {gate, up}, in.entry().shape)};
}

template <Activation Function>
std::optional<Value> gated(Importer& in) {
  const auto [gate, up] = gate_and_up(in);
  const size_t of_gate = in.node_of(gate);
  return activated(in, Function, of_gate, in.node_of(up));
}

// As a gated one, whose noise allows for ggml's table of f16 values.
template <Activation Function>
std::optional<Value> ungated(Importer& in) {
  const size_t x = in.node_of(in.source(0));
  Sketch sketch;
  const auto ones = sketch.constant(1).as({0, in.entry().shape, {}});
  return activated(in, Function, x, in.add(std::move(sketch), ones));
}

constexpr auto weighted_table = std::to_array<Rule>({
    {"MUL_MAT", product},
    {"MUL_MAT_ID", product_of_experts},
    {"GET_ROWS", look_up},
    {"ROPE", rope},
    {"SWIGLU", gated<Activation::Silu>},
    {"GEGLU", gated<Activation::GeluTanh>},
    {"GEGLU_ERF", gated<Activation::Gelu>},
    {"GELU", ungated<Activation::GeluTanh>},
    {"GELU_ERF", ungated<Activation::Gelu>},
});

}  // namespace

std::pair<Operand, Operand> gate_and_up(const Importer& in) {
  const Operand first = in.source(0);
  if (in.has_source(1)) return {first, in.source(1)};
  const size_t half = first.view.shape[0] / 2;
  Importer::require(half > 0);
  const bool is_swapped = in.entry().integer(1) != 0;
  return {{first.value, first.view.narrowed(0, is_swapped ? half : 0, half)},
          {first.value, first.view.narrowed(0, is_swapped ? 0 : half, half)}};
}

std::span<const Rule> weighted_rules() { return weighted_table; }

}  // namespace lockstep::reference::ggml
