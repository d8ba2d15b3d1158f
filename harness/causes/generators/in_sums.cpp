// A product that sums only a range of its inputs or some experts, and zeros within a span.

#include <fmt/format.h>

#include "harness/causes/generators/best_range.hpp"
#include "harness/causes/generators/generators.hpp"
#include "harness/causes/suspect.hpp"
#include "harness/numerics/noise.hpp"

namespace lockstep::generators {
namespace {

using reference::CodedWeight;
using reference::OpKind;

// In each stretch of `width` columns.
void zero_columns(RowRange range, size_t width, Matrix& values) {
  for (size_t start = 0; start < values.values.size(); start += width)
    std::fill_n(values.values.data() + start + range.begin, range.size(), 0);
}

// What a vectorised loop leaves over.
bool is_a_tail(RowRange lost, size_t inputs) {
  constexpr size_t widest_tile = 512;
  const size_t count = lost.size();
  bool is_usual = count <= 32;
  for (size_t width = 2; width <= widest_tile; width *= 2)
    is_usual |= count == inputs % width || 2 * count == width;
  return lost.end == inputs && 2 * count < inputs && is_usual;
}

Hypothesis partial_sum(const Suspect& suspect, RowRange range, bool is_kept, size_t inputs) {
  const std::vector<RowRange> lost =
      is_kept ? std::vector<RowRange>{{0, range.begin}, {range.end, inputs}} : std::vector{range};
  const auto change = [lost, inputs](Trial& trial) {
    trial.change_input(0, [&](Matrix& values) {
      for (const RowRange part : lost) zero_columns(part, inputs, values);
    });
  };
  if (!is_kept && is_a_tail(range, inputs)) {
    return suspect.make("tail-skipped", "the last inputs are dropped", change)
        .with_value(static_cast<double>(range.size()));
  }
  const std::string what =
      fmt::format("{} inputs {} of {}", is_kept ? "only" : "all but", in_words(range), inputs);
  return suspect.make("partial-sum", what, change);
}

void add_usual_ranges(Suspect& suspect, size_t inputs) {
  std::set<size_t> tails{1, 2, 3, 4, inputs / 2};
  for (size_t width = 2; width <= 512; width *= 2) tails.insert(inputs % width);
  for (const size_t count : tails) {
    if (count > 0 && 2 * count <= inputs)
      suspect.add(partial_sum(suspect, {inputs - count, inputs}, false, inputs));
  }
  if (inputs > 1) suspect.add(partial_sum(suspect, {0, inputs / 2}, false, inputs));
}

// Running sums of the terms of some wrong values give the sum over any range at once.
void add_fitted_ranges(Suspect& suspect, const CodedWeight& weight) {
  constexpr size_t most_values = 96;
  const Matrix x = suspect.read(suspect.node.inputs[0], suspect.actual.rows);
  Matrix sums({0, weight.cols + 1}, most_values);  // in units of the noise
  std::vector<double> missing;
  for (size_t at = 0; at < suspect.noise.values.size() && missing.size() < most_values; ++at) {
    const double noise = suspect.noise.values[at];
    if (noise == not_judged) continue;
    const std::vector<double> w = weight.row(at % weight.rows);
    const auto own = x[x.rows.begin + at / weight.rows];
    for (size_t i = 0; i < weight.cols; ++i)
      sums[i + 1][missing.size()] = sums[i][missing.size()] + own[i] * w[i] / noise;
    missing.push_back((suspect.exact.values[at] - suspect.actual.values[at]) / noise);
  }
  for (const bool is_kept : {false, true}) {
    const RangeFit fit = best_range(weight.cols, weight.cols, [&](RowRange range) {
      double misfit = 0;
      for (size_t i = 0; i < missing.size(); ++i) {
        const double within = sums[range.end][i] - sums[range.begin][i];
        const double gap = missing[i] - (is_kept ? sums[weight.cols][i] - within : within);
        misfit += gap * gap;
      }
      return misfit;
    });
    if (fit.range.size() > 0 && fit.range.size() < weight.cols)
      suspect.add(partial_sum(suspect, fit.range, is_kept, weight.cols));
  }
}

// The last outputs of a product hold only its bias, if it has one.
void add_unwritten_tail(Suspect& suspect) {
  const auto row = suspect.actual[suspect.worst_row];
  const std::vector<double> bias = reference::operands_of(suspect.node.op).vectors.at("bias");
  size_t written = row.size();
  while (written > 0 &&
         (row[written - 1] == 0 || std::abs(row[written - 1] / bias[written - 1] - 1) < 0.01))
    --written;
  if (written == row.size() || 2 * written < row.size()) return;
  const auto change = [written](Trial& trial) {
    CodedWeight& weight = *reference::output_weights(trial.op);
    weight = reference::only_within(weight, {0, written}, {0, weight.cols});
  };
  suspect.add("tail-skipped", "the last outputs are never written", change)
      .with_value(-static_cast<double>(row.size() - written));
}

void add_missing_experts(Suspect& suspect) {
  const size_t outputs = suspect.node.type.row().width;
  const size_t count = reference::large_weights(suspect.node.op)->rows / outputs;
  std::vector<RowRange> ranges{{0, count / 2}, {count / 2, count}};
  const size_t row = suspect.worst_row;
  for (const double id : suspect.read(suspect.node.inputs[1], {row, row + 1}).values) {
    if (const size_t expert = reference::place_of(id, count); expert < count)
      ranges.push_back({expert, expert + 1});
  }
  for (const RowRange lost : ranges) {
    const auto change = [lost, outputs, count](Trial& trial) {
      trial.change_result([&, lost, outputs, count](Matrix& values) {
        const Matrix ids = trial.inputs[1]->slice(values.rows);
        for (size_t slot = 0; slot < ids.values.size(); ++slot) {
          const size_t expert = reference::place_of(ids.values[slot], count);
          if (expert >= lost.begin && expert < lost.end)
            std::fill_n(&values.values[slot * outputs], outputs, 0);
        }
      });
    };
    const std::string what =
        fmt::format("without expert{} {}", lost.size() > 1 ? "s" : "", in_words(lost));
    if (lost.size() > 0) suspect.add("partial-sum", what, change);
  }
}

}  // namespace

void in_sums(Suspect& suspect) {
  const OpKind kind = reference::kind_of(suspect.node.op);
  if (kind != OpKind::Product && kind != OpKind::Experts) return;
  const CodedWeight& weight = *reference::large_weights(suspect.node.op);
  add_usual_ranges(suspect, weight.cols);
  if (kind == OpKind::Experts) return add_missing_experts(suspect);
  if (!suspect.is_the_failing_site()) return;
  add_fitted_ranges(suspect, weight);
  add_unwritten_tail(suspect);
}

// No trace shows these values, so each range that is tried costs the rest of the span.
void in_hidden_ranges(Suspect& suspect) {
  constexpr size_t points = 8;
  const reference::Node& node = suspect.node;
  const OpKind kind = reference::kind_of(node.op);
  const auto add_best = [&](size_t count, const auto& change_for) {
    const RangeFit fit = best_range(
        count, points, [&](RowRange range) { return suspect.misfit_under(change_for(range)); });
    if (fit.range.size() > 0 && fit.range.size() < count) suspect.add(change_for(fit.range));
  };
  if (kind == OpKind::Experts || (kind == OpKind::Product && !suspect.is_the_failing_site())) {
    const size_t inputs = reference::large_weights(node.op)->cols;
    add_best(inputs, [&](RowRange range) { return partial_sum(suspect, range, false, inputs); });
  }
  if (const reference::AttentionShape* shape = reference::attention_shape(node.op);
      shape != nullptr && node.inputs.size() > 1) {
    add_best(shape->head_dim, [&, width = shape->head_dim](RowRange range) {
      const std::string what =
          fmt::format("a score sums all but columns {} of {}", in_words(range), width);
      return suspect.make("partial-sum", what, [range, width](Trial& trial) {
        trial.change_input(0, std::bind_front(zero_columns, range, width));
      });
    });
  }
  if (suspect.is_the_failing_site() || reference::is_exact(node.op) ||
      node.type.dtype == reference::Dtype::Integer)
    return;
  for (const size_t width : std::set{node.type.row().width, suspect.cols()}) {
    add_best(width, [&](RowRange range) {
      const std::string what =
          fmt::format("columns {} of {}{} are 0", in_words(range),
                      width < suspect.cols() ? "each head of " : "", name_of(node));
      return suspect
          .make("not-written", what,
                [range, width](Trial& trial) {
                  trial.change_result(std::bind_front(zero_columns, range, width));
                })
          .with_key({});
    });
  }
}

}  // namespace lockstep::generators
