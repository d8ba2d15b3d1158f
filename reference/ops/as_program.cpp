#include "reference/ops/as_program.hpp"

#include "reference/programs/sketch.hpp"

namespace lockstep::reference {
namespace {

using Tensor = Sketch::Tensor;

// In stretches of `width` values.
Tensor next_input(Sketch& sketch, size_t cols, size_t width) {
  return sketch.input(0, cols, Dtype::OfEngine, View::dense({width, cols / width, 1, 1}));
}

BoundProgram finished(Sketch& sketch, const Tensor& result) {
  return std::move(sketch).finish(result, Dtype::OfEngine, "");
}

BoundProgram steps_of(const RmsNorm& op, size_t cols) {
  Sketch sketch;
  const size_t width = op.gain.cols;
  const Tensor x = next_input(sketch, cols, width);
  sketch.compute_in(Dtype::F32);
  const Tensor squares = sketch.along("sum", 1, {sketch.map("pow", x, 2)});
  const Tensor mean = sketch.map("div", squares, static_cast<double>(width));
  const Tensor factor = sketch.map("rsqrt", {sketch.map("add", mean, op.eps)});
  Tensor gain = sketch.weight(std::make_shared<AssembledWeight>("the gain", op.gain),
                              View::dense({width, 1, 1, 1}));
  if (op.gain_offset != 0) gain = sketch.map("add", gain, op.gain_offset);
  sketch.compute_in(Dtype::OfEngine);
  return finished(sketch, sketch.map("mul", {sketch.map("mul", {x, factor}), gain}));
}

// x cos + turned(x) sin, as transformers writes it.
BoundProgram steps_of(const Rope& op, size_t cols) {
  Sketch sketch;
  const size_t pairs = op.frequencies.size();
  const size_t heads = cols / op.head_dim;
  const Tensor x = next_input(sketch, cols, op.head_dim);
  const Tensor position = sketch.input(0, 1, Dtype::Integer, {});
  // The axes are the pair, its two members and the head.
  const View rotated{op.first_column,
                     {pairs, 2, heads, 1},
                     {op.pairing == QkOrder::Halves ? 1U : 2U,
                      op.columns(0).second - op.first_column, op.head_dim, 0}};
  sketch.compute_in(Dtype::F32);
  const Tensor angle =
      sketch.map("mul", {position, sketch.values(op.frequencies, View::dense({pairs, 1, 1, 1}))});
  sketch.compute_in(Dtype::OfEngine);
  const auto times = [&](const Tensor& values, std::string_view function) {
    const Tensor factor = sketch.map(function, {angle});
    return sketch.map(
        "mul", {values, op.magnitude == 1 ? factor : sketch.map("mul", factor, op.magnitude)});
  };
  const Tensor turned = sketch.zeros(rotated.shape);
  sketch.copy(sketch.map("neg", {x.as(rotated.narrowed(1, 1, 1))}),
              turned.as(turned.view.narrowed(1, 0, 1)));
  sketch.copy(x.as(rotated.narrowed(1, 0, 1)), turned.as(turned.view.narrowed(1, 1, 1)));
  const Tensor sum = sketch.map("add", {times(x.as(rotated), "cos"), times(turned, "sin")});
  const Tensor y = sketch.map("copy", {x});
  sketch.copy(sum, y.as(rotated));
  return finished(sketch, y);
}

BoundProgram steps_of(const GatedActivation& op, size_t cols) {
  Sketch sketch;
  const Tensor gate = next_input(sketch, cols, cols);
  const Tensor up = next_input(sketch, cols, cols);
  const std::string_view function =
      op.kind == Activation::GeluTanh ? "gelu_tanh" : name_of(op.kind);
  return finished(sketch, sketch.map("mul", {sketch.map(function, {gate}), up}));
}

BoundProgram steps_of(const Add& /*op*/, size_t cols) {
  Sketch sketch;
  return finished(
      sketch, sketch.map("add", {next_input(sketch, cols, cols), next_input(sketch, cols, cols)}));
}

}  // namespace

std::optional<BoundProgram> as_program(const Op& op, size_t cols) {
  return std::visit(
      [&](const auto& one) -> std::optional<BoundProgram> {
        if constexpr (requires { one.bound; }) return one.bound;
        if constexpr (requires { steps_of(one, cols); }) return steps_of(one, cols);
        return std::nullopt;
      },
      op);
}

Op op_of(BoundProgram bound) {
  if (bound.program->tile_axis) return Formula(std::move(bound));
  if (bound.program->length == 0) return RowProgram{std::move(bound)};
  return SequenceProgram{std::move(bound)};
}

}  // namespace lockstep::reference
