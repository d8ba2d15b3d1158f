#include "lockstep/kernel.hpp"

#include "base/named.hpp"
#include "harness/findings/cell.hpp"
#include "harness/products/library.hpp"
#include "harness/replay/op_replay.hpp"
#include "reference/families/rope_frequencies.hpp"

namespace lockstep::testing {
namespace {

// A user's op, as the reference takes it.
struct Problem {
  reference::Op op;
  reference::RowShape shape;
  std::vector<Matrix> inputs;  // the first has the rows that are judged
  std::span<const int32_t> positions = {};
};

size_t whole_parts(const char* name, size_t size, size_t part) {
  if (size == 0 || part == 0 || size % part != 0)
    throw Error("{} has {} elements, which are not whole rows of {}", name, size, part);
  return size / part;
}

Matrix matrix_of(const char* name, Floats values, size_t cols) {
  Matrix matrix({0, whole_parts(name, values.size(), cols)}, cols);
  matrix.values.assign(values.begin(), values.end());
  return matrix;
}

void require_size(const char* name, size_t size, size_t needed) {
  if (size != needed) throw Error("{} has {} elements where {} are needed", name, size, needed);
}

Weight vector_of(Floats values) {
  return {WeightType::F32, 1, values.size(),
          values.empty() ? nullptr : std::as_bytes(values).data()};
}

Problem problem_of(const Linear& op) {
  const WeightTypeInfo& type = require_named(weight_types, op.weight_type, "weight type");
  whole_parts("a row of weights", op.inputs, type.block_values);
  const size_t outputs = whole_parts("weights", op.weights.size(), bytes_for(type.type, op.inputs));
  if (!op.bias.empty()) require_size("bias", op.bias.size(), outputs);
  return {reference::Linear{Weight{type.type, outputs, op.inputs, op.weights.data()},
                            vector_of(op.bias)},
          {0, outputs},
          {matrix_of("x", op.x, op.inputs)}};
}

Problem problem_of(const RmsNorm& op) {
  return {reference::RmsNorm{vector_of(op.gain), op.eps},
          {0, op.gain.size()},
          {matrix_of("x", op.x, op.gain.size())}};
}

Problem problem_of(const Rope& op) {
  whole_parts("a head", op.head_dim, 2);
  const size_t width = whole_parts("x", op.x.size(), op.positions.size());
  return {reference::Rope{reference::rope_frequencies({op.theta}, op.head_dim), op.head_dim,
                          op.interleaved ? QkOrder::Interleaved : QkOrder::Halves},
          {whole_parts("a row of x", width, op.head_dim), op.head_dim},
          {matrix_of("x", op.x, width)},
          op.positions};
}

Problem problem_of(const Attention& op) {
  if (op.kv_heads == 0 || op.heads % op.kv_heads != 0)
    throw Error("{} heads cannot be shared evenly among {} KV heads", op.heads, op.kv_heads);
  require_size("v", op.v.size(), op.k.size());
  Matrix q = matrix_of("q", op.q, op.heads * op.head_dim);
  const Matrix k = matrix_of("k", op.k, op.kv_heads * op.head_dim);
  if (q.rows.end > k.rows.end) throw Error("q has {} rows, and k only {}", q.rows.end, k.rows.end);
  q.rows = {k.rows.end - q.rows.end, k.rows.end};
  const double scale = op.scale != 0 ? op.scale : 1 / std::sqrt(op.head_dim);
  return {reference::Attention{{op.heads, op.kv_heads, op.head_dim, scale, op.cap, op.window}},
          {op.heads, op.head_dim},
          {q, k, matrix_of("v", op.v, k.cols)}};
}

Problem of_two(reference::Op op, Floats a, Floats b) {
  require_size("the second input", b.size(), a.size());
  return {std::move(op),
          {0, a.size()},
          {matrix_of("the first input", a, a.size()), matrix_of("the second input", b, a.size())}};
}

Problem problem_of(const GatedActivation& op) {
  return of_two(reference::GatedActivation{parse_activation(op.activation)}, op.gate, op.up);
}

Problem problem_of(const Add& op) { return of_two(reference::Add{}, op.a, op.b); }

lockstep::Numerics numerics_of(const Numerics& named, const Problem& problem) {
  lockstep::Numerics numerics = require_named(profiles(), named.profile, "profile").numerics;
  numerics.precision = parse_precision(named.precision);
  numerics.cache = parse_cache(named.kv);
  if (numerics.cache.mixed) throw Error("one kernel cannot be held to a mixed cache");
  if (reference::reads_history(problem.op, 1))
    whole_parts("a row of k", problem.inputs[1].cols, info(numerics.cache.type).block_values);
  return numerics;
}

// Rows before those that are judged are an earlier step.
Timeline timeline_of(const Problem& problem) {
  const RowRange rows = problem.inputs[0].rows;
  Timeline timeline;
  for (size_t row = 0; row < rows.end; ++row) {
    timeline.append(
        {.position = problem.positions.empty() ? static_cast<int32_t>(row) : problem.positions[row],
         .step = row < rows.begin ? 0 : 1});
  }
  return timeline;
}

Result judge(const Replayed& replayed, const Matrix& actual, reference::RowShape shape) {
  const size_t heads = std::max<size_t>(shape.heads, 1);
  const size_t cells = actual.rows.size() * heads;
  Cell worst;
  size_t worst_index = 0;
  size_t blind = 0;
  for (size_t index = 0; index < cells; ++index) {
    const auto of = [&](const Matrix& matrix) {
      return std::span(matrix.values).subspan(index * shape.width, shape.width);
    };
    const Cell cell =
        compare_elements(of(replayed.values.exact), of(actual), of(replayed.noise), noise_limit);
    blind += cell.blind ? 1 : 0;
    if (cell.ratio <= worst.ratio) continue;
    worst = cell;
    worst_index = index;
  }
  if (worst.ratio <= 1 && 2 * blind > cells)
    return {false, worst.ratio,
            "cannot be judged: at these inputs, the noise would pass zeros too"};
  if (worst.ratio == 0) return {true, 0, "is exact"};
  return {worst.ratio <= 1, worst.ratio,
          fmt::format("has {:.9g} for {:.9g} at row {}{}, column {}: {:.3g} times the limit",
                      worst.actual, worst.expected, worst_index / heads,
                      shape.heads > 0 ? fmt::format(", head {}", worst_index % heads) : "",
                      worst.column, worst.ratio)};
}

}  // namespace

Result check(const Op& op, Floats output, const Numerics& numerics) {
  const Problem problem = std::visit([](const auto& one) { return problem_of(one); }, op);
  const lockstep::Numerics rounding = numerics_of(numerics, problem);
  Matrix actual(problem.inputs[0].rows, problem.shape.cols());
  if (output.size() != actual.values.size()) {
    return {false, INFINITY,
            fmt::format("has {} values where {} are due", output.size(), actual.values.size())};
  }
  actual.values.assign(output.begin(), output.end());

  const reference::Node node{{}, problem.op, {}, {}};
  const Timeline timeline = timeline_of(problem);
  std::vector<SpanValues> inputs;
  inputs.reserve(problem.inputs.size());
  OpReplay replay{node, timeline, {}, rounding, {}, {1, &openblas_products}};
  for (const Matrix& input : problem.inputs)
    replay.inputs.push_back(&inputs.emplace_back(SpanValues{input, {}}));
  return judge(replay.nearest(actual, problem.shape.width), actual, problem.shape);
}

}  // namespace lockstep::testing
