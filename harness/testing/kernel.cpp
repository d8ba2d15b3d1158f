#include "lockstep/kernel.hpp"

#include "base/named.hpp"
#include "harness/judge/conclude.hpp"
#include "harness/judge/judge.hpp"
#include "harness/products/library.hpp"
#include "harness/trace/memory_trace.hpp"
#include "reference/ops/rope_frequencies.hpp"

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

JudgeOptions options_for(const Numerics& named, const Problem& problem) {
  JudgeOptions options;
  options.profile = &require_named(profiles(), named.profile, "profile");
  options.precision = parse_precision(named.precision);
  const CacheSpec cache = parse_cache(named.kv);
  if (cache.mixed) throw Error("one kernel cannot be held to a mixed cache");
  if (reference::reads_cache(problem.op))
    whole_parts("a row of k", problem.inputs[1].cols, info(cache.type).block_values);
  options.cache = cache.name();
  options.products = &openblas_products;
  options.allow_partial = true;  // the keys have rows that the result lacks
  options.names_causes = options.audits = false;
  return options;
}

// Attention's rows are one sequence, whose rows before those that are judged are an earlier step.
// Any other op's rows are a sequence each.
Timeline timeline_of(const Problem& problem) {
  const RowRange rows = problem.inputs[0].rows;
  Timeline timeline;
  for (size_t row = 0; row < rows.end; ++row) {
    const auto number = static_cast<int32_t>(row);
    timeline.append({.position = problem.positions.empty() ? number : problem.positions[row],
                     .step = row < rows.begin ? 0 : 1,
                     .sequence = reference::reads_cache(problem.op) ? 0 : number});
  }
  return timeline;
}

Result result_of(const reports::SiteResult& site, const Problem& problem) {
  if (site.detail.value().worst.empty()) return {true, 0, "is exact"};
  const reports::WorstValue& worst = site.detail->worst.front();
  const auto row =
      static_cast<size_t>(reference::reads_cache(problem.op) ? worst.position : worst.sequence);
  const bool passes = site.status == reports::SiteStatus::Agrees;
  return {
      passes, site.ratio,
      fmt::format(
          "has {:.9g} for {:.9g} at row {}{}, column {}: {:.3g} times the limit{}", worst.actual,
          worst.expected, row - problem.inputs[0].rows.begin,
          problem.shape.heads > 0 ? fmt::format(", head {}", worst.head) : "", worst.column,
          worst.ratio,
          passes || worst.ratio > 1 ? "" : ", and its values are together too large or too small")};
}

}  // namespace

Result check(const Op& op, Floats output, const Numerics& numerics) {
  const Problem problem = std::visit([](const auto& one) { return problem_of(one); }, op);
  const JudgeOptions options = options_for(numerics, problem);
  Matrix actual(problem.inputs[0].rows, problem.shape.cols());
  if (output.size() != actual.values.size()) {
    return {false, INFINITY,
            fmt::format("has {} values where {} are due", output.size(), actual.values.size())};
  }
  actual.values.assign(output.begin(), output.end());

  reference::Graph graph;
  MemoryTrace trace;
  trace.timeline = timeline_of(problem);
  const auto add = [&](reference::Op own, std::vector<size_t> inputs, const Matrix& values,
                       RowShape shape) {
    const Site site{SiteName(fmt::format("tensor{}", graph.size()))};
    graph.push_back({site, std::move(own), std::move(inputs), reference::TensorType::of(shape)});
    trace.set(site, values, shape);
  };
  std::vector<size_t> inputs;
  for (const Matrix& input : problem.inputs) {
    inputs.push_back(graph.size());
    add(reference::InputTensor{}, {}, input, {0, input.cols});
  }
  add(problem.op, inputs, actual, problem.shape);
  try {
    return result_of(judge(graph, trace, options).sites.back(), problem);
  } catch (const NothingJudged&) {
    return {false, 0, "cannot be judged: at these inputs, the noise would pass zeros too"};
  }
}

}  // namespace lockstep::testing
