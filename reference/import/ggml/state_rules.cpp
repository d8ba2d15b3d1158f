#include "reference/import/ggml/importer.hpp"

namespace lockstep::reference::ggml {
namespace {

using Kind = Value::Kind;
using Tensor = Sketch::Tensor;

// Fetching or clearing a state gives that state.
std::optional<Value> on_state(Importer& in) {
  const Value state = in.source(0).value;
  return state.kind == Kind::Cache ? std::optional(state) : std::nullopt;
}

// A cast counts as the rounding of whatever reads it.
std::optional<Value> copy(Importer& in) {
  if (in.has_source(1) && in.source(1).value.kind == Kind::Cache) return in.source(1).value;
  const Operand from = in.source(0);
  if (from.value.kind == Kind::Cache || from.value.kind == Kind::Input) return from.value;
  Importer::require(from.view.size() == View::dense(in.entry().shape).size());
  return Value{Kind::Rows, in.node_of(from)};
}

std::optional<Value> after_state(Importer& in) {
  if (!in.has_source(0) || in.source(0).value.kind != Kind::Cache) return std::nullopt;
  if (in.entry().integer(0) != 0) throw NotKnown("a shift by one token");
  return Value{Kind::Window, in.node_of(in.source(1))};
}

std::optional<Value> convolve(Importer& in) {
  const Value window = in.source(0).value;
  if (window.kind != Kind::Window) throw NotKnown("ggml's SSM_CONV without a state");
  const Convolution op{in.matrix_of(in.source(1))};
  Importer::require(in.width_of(window.index) == op.taps.rows);
  if (View::dense(in.entry().shape).size() != op.taps.rows)
    throw NotKnown("a convolution that gives earlier rows too");
  return Value{Kind::Rows, in.add(op, {window.index}, in.entry().shape)};
}

// A node for write(sketch).
template <typename Write>
size_t sketched(Importer& in, const Write& write) {
  Sketch sketch;
  const Tensor result = write(sketch);
  return in.add(std::move(sketch), result);
}

// ggml's result goes on with the new state, which only its cache reads.
Value recur(Importer& in, const Recurrence& op, const std::vector<size_t>& inputs) {
  const auto per_head = [&](size_t input) {
    Importer::require(in.width_of(inputs[input]) % op.heads == 0);
    return in.width_of(inputs[input]) / op.heads;
  };
  constexpr size_t largest_state = size_t{1} << 22;  // of a head
  Importer::require(per_head(1) * per_head(2) <= largest_state && per_head(0) == per_head(1) &&
                    per_head(4) == 1 && (per_head(3) == 1 || per_head(3) == per_head(1)));
  return {Kind::Rows, in.add(op, inputs, {per_head(2), op.heads, 1, 1})};
}

std::optional<Value> state_space_scan(Importer& in) {
  const size_t heads = in.source(1).view.shape[1];
  // Neighbouring heads share B and C.
  const auto for_each_head = [&](Operand groups) {
    const auto [offset, shape, strides] = groups.view;
    Importer::require(heads % shape[1] == 0);
    groups.view = {
        offset, {shape[0], heads / shape[1], shape[1], 1}, {strides[0], 0, strides[1], 0}};
    return in.node_of(groups);
  };
  const auto step_size = [&](Sketch& sketch) {
    return sketch.map("softplus", {in.load(sketch, in.source(2))});
  };
  const auto log_decay = [&](Sketch& sketch) {
    const Tensor by_head = step_size(sketch).as(View::dense({1, heads, 1, 1}));
    return sketch.map("mul", {in.load(sketch, in.source(3)), by_head});
  };
  return recur(in, {heads, false},
               {for_each_head(in.source(5)), for_each_head(in.source(4)), in.node_of(in.source(1)),
                sketched(in, log_decay), sketched(in, step_size)});
}

std::optional<Value> delta_rule(Importer& in) {
  const Extents of_values = in.source(2).view.shape;
  const auto for_each_head = [&](size_t slot, double factor) {
    return sketched(in, [&](Sketch& sketch) {
      const Tensor all = sketch.zeros({in.source(slot).view.shape[0], of_values[1], 1, 1});
      sketch.copy(in.load(sketch, in.source(slot)), all);
      return factor == 1 ? all : sketch.map("mul", all, factor);
    });
  };
  return recur(in, {of_values[1], true},
               {for_each_head(0, 1 / std::sqrt(of_values[0])), for_each_head(1, 1),
                in.node_of(in.source(2)), in.node_of(in.source(3)), in.node_of(in.source(4))});
}

constexpr auto state_table = std::to_array<Rule>({{"GET_ROWS", on_state},
                                                  {"SCALE", on_state},
                                                  {"CPY", copy},
                                                  {"CONT", copy},
                                                  {"DUP", copy},
                                                  {"CONCAT", after_state},
                                                  {"SSM_CONV", convolve},
                                                  {"SSM_SCAN", state_space_scan},
                                                  {"GATED_DELTA_NET", delta_rule}});

}  // namespace

std::span<const Rule> state_rules() { return state_table; }

}  // namespace lockstep::reference::ggml
