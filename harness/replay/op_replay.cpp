#include "harness/replay/op_replay.hpp"

#include <algorithm>

#include "harness/findings/cell.hpp"
#include "harness/replay/choices.hpp"
#include "harness/replay/rounded_op.hpp"

namespace lockstep {
namespace {

// A row's misfit is above the first if its errors are unusually large, as under a way of
// rounding that is only nearly the engine's, and above the second if it fails.
constexpr double fitting = 1;
constexpr double passing = 2;
constexpr double largest_usual_error = 4;  // in units of the noise
constexpr size_t few_ways = 6;

// Without noise, only the order of these means anything.
double misfit(const Replayed& replayed, const Matrix& actual, size_t row) {
  const auto exact = replayed.values.exact[row];
  if (!replayed.noise.values.empty()) {
    const Cell cell = compare_elements(exact, actual[row], replayed.noise[row]);
    if (cell.ratio > noise_limit) return passing * cell.ratio / noise_limit;
    const double rms =
        std::sqrt(cell.squares / static_cast<double>(std::max<size_t>(cell.values, 1)));
    const double size = std::max(rms / row_rms_limit, cell.ratio / largest_usual_error);
    return size <= 1 ? fitting * size : fitting + size / noise_limit;
  }
  double squares = 0;
  for (size_t i = 0; i < exact.size(); ++i)
    squares += (actual[row][i] - exact[i]) * (actual[row][i] - exact[i]);
  return squares;
}

Replayed attempt_on(const OpReplay& op, const Rounding& way, RowRange rows, const Matrix& actual,
                    size_t width) {
  RoundedOp attempt(op, way, rows, false);
  attempt.add_spread_of_queries_and_keys();
  Replayed replayed = attempt.run();
  if (may_shift(op.node)) take_out_shift(replayed.values, actual);
  add_span_noise(replayed, width);
  replayed.values.noisy.clear();
  return replayed;
}

// Each way that is tried costs a whole replay. So one row, and only a few of a product's outputs,
// are used to find the way that will probably fit. Returns whether it does there.
bool put_likeliest_first(OpReplay op, std::span<Rounding> ways, size_t row, size_t rows,
                         const Matrix& actual, size_t width) {
  constexpr size_t many_rows = 128;
  constexpr size_t few_outputs = 32;
  constexpr double good_enough = fitting / 2;  // the engine's own way leaves about this
  const bool is_cut = reference::output_weights(op.node.op) != nullptr && actual.cols > few_outputs;
  const bool is_worth_it =
      ways.size() > few_ways || (op.with_noise && !op.alteration && (is_cut || rows >= many_rows));
  if (ways.size() == 1 || !is_worth_it) return true;
  if (is_cut) {
    op.alteration = [supposed = op.alteration](Trial& trial) {
      if (supposed) supposed(trial);
      const size_t first = trial.outputs ? trial.outputs->begin : 0;
      trial.outputs = {first, first + few_outputs};
    };
  }
  std::pair<double, size_t> best{INFINITY, 0};
  for (size_t i = 0; i < ways.size() && !(op.with_noise && best.first <= good_enough); ++i) {
    best = std::min(
        best, {misfit(attempt_on(op, ways[i], {row, row + 1}, actual, is_cut ? few_outputs : width),
                      actual, row),
               i});
  }
  const auto likeliest = ways.begin() + static_cast<ptrdiff_t>(best.second);
  std::rotate(ways.begin(), likeliest, likeliest + 1);
  return op.with_noise && best.first <= fitting;
}

// Keeps for each row the first way that fits, or else the nearest.
Replayed best_of(const OpReplay& op, std::vector<Rounding> ways, RowRange rows,
                 const Matrix& actual, size_t width) {
  bool is_promising =
      put_likeliest_first(op, ways, rows.begin + rows.size() / 2, rows.size(), actual, width);
  std::optional<Replayed> quick;
  if (op.may_screen) quick = RoundedOp(op, ways.front(), rows, false).run_if_right(actual);
  Replayed best = quick ? std::move(*quick) : attempt_on(op, ways.front(), rows, actual, width);
  const auto is_settled = [&](size_t row) {
    return op.with_noise && misfit(best, actual, row) <= fitting;
  };
  for (size_t next = 1; next < ways.size(); ++next) {
    while (rows.size() > 0 && is_settled(rows.begin)) ++rows.begin;
    while (rows.size() > 0 && is_settled(rows.end - 1)) --rows.end;
    if (rows.size() == 0) break;
    // Of a scheme's dozens of conventions, only the likely ones are tried. A row that fails under
    // its likeliest fails under all.
    if (ways.size() > few_ways) {
      if (!is_promising) break;
      is_promising = put_likeliest_first(op, std::span(ways).subspan(next), rows.begin, rows.size(),
                                         actual, width);
    }
    const Replayed other = attempt_on(op, ways[next], rows, actual, width);
    for (size_t row = rows.begin; row < rows.end; ++row) {
      if (is_settled(row) || !(misfit(other, actual, row) < misfit(best, actual, row))) continue;
      std::ranges::copy(other.values.exact[row], best.values.exact[row].begin());
      if (op.with_noise) std::ranges::copy(other.noise[row], best.noise[row].begin());
    }
  }
  return best;
}

bool is_16_bits(Precision type) { return type == Precision::F16 || type == Precision::Bf16; }

bool has_finer_value(Precision type, std::span<const double> values) {
  return std::ranges::any_of(values, [&](double value) {
    return round_to(type, static_cast<float>(value)) != value && !std::isnan(value);
  });
}

// Whether Q, K or V was recorded with more bits than the engine's 16.
bool has_finer_inputs(const OpReplay& op) {
  const Precision type = op.numerics.precision;
  return is_16_bits(type) && op.inputs_are_recorded && reference::reads_cache(op.node.op) &&
         std::ranges::any_of(op.inputs, [&](const Ensemble* input) {
           return has_finer_value(type, input->exact.values);
         });
}

// transformers keeps some results in f32, such as a residual or a gated norm's, that another engine
// stores in its 16 bits. A row shows that by having no finer value.
void allow_for_narrow_storage(const OpReplay& op, const Matrix& actual, Replayed& replayed) {
  const Precision type = op.numerics.precision;
  if (!is_16_bits(type) || !op.with_noise || op.node.type.dtype != reference::Dtype::F32 ||
      !reference::has_steps(op.node.op))
    return;
  const double roundoff = storage_roundoff(op.numerics);
  for (size_t row = replayed.noise.rows.begin; row < replayed.noise.rows.end; ++row) {
    if (has_finer_value(type, actual[row])) continue;
    for (size_t i = 0; i < actual.cols; ++i) {
      if (double& noise = replayed.noise[row][i]; noise != not_judged)
        noise = std::hypot(noise, roundoff * replayed.values.exact[row][i]);
    }
  }
}

// Joins the results of replay(ways, rows) for each stretch of rows that may round in the same ways.
template <typename Replay>
Replayed by_roundings(const OpReplay& op, RowRange rows, bool is_recorded, const Replay& replay) {
  const auto ways_of = [&, finer = has_finer_inputs(op)](size_t row) {
    return roundings_of({op.node, op.numerics, op.timeline, row, finer, is_recorded});
  };
  Replayed whole;
  for (RowRange alike{0, rows.begin}; alike.end < rows.end;) {
    alike.begin = alike.end;
    const std::vector<Rounding> ways = ways_of(alike.begin);
    while (alike.end < rows.end && ways_of(alike.end) == ways) ++alike.end;
    whole.append(replay(ways, alike));
  }
  return whole;
}

}  // namespace

OpReplay OpReplay::of_node(const reference::Graph& graph, size_t index, const Timeline& timeline,
                           const Numerics& numerics, QkOrder engines_order,
                           reference::Compute compute) {
  const reference::Node& node = graph[index];
  OpReplay op{node, timeline, {}, numerics, {}, compute};
  if (const auto* shape = reference::attention_shape(node.op);
      shape != nullptr && !shape->has_engines_order)
    op.keys = {shape->head_dim, engines_order, graph.qk_order};
  if (reference::kind_of(node.op) == reference::OpKind::Choice)
    op.score_roundoff = storage_roundoff(graph[node.inputs[0]], numerics);
  return op;
}

Ranking OpReplay::ranking(size_t row) const { return {*inputs[0], row, score_roundoff}; }

Replayed OpReplay::nearest(const Matrix& actual, size_t width) const {
  if (reference::kind_of(node.op) == reference::OpKind::Choice) {
    Replayed judged{{actual, {}}, actual};
    for (size_t row = actual.rows.begin; row < actual.rows.end; ++row)
      ranking(row).judge(actual[row], judged.values.exact[row], judged.noise[row]);
    return judged;
  }
  Replayed replayed =
      by_roundings(*this, actual.rows, true, [&](const std::vector<Rounding>& ways, RowRange rows) {
        return best_of(*this, ways, rows, actual, width);
      });
  allow_for_narrow_storage(*this, actual, replayed);
  return replayed;
}

Ensemble OpReplay::unseen(RowRange rows, uint64_t seed) const {
  const auto is_noisy = [](const Ensemble* input) { return !input->noisy.empty(); };
  if (with_noise && reference::is_exact(node.op) && std::ranges::none_of(inputs, is_noisy)) {
    OpReplay plain = *this;
    plain.with_noise = false;
    return plain.unseen(rows, seed);
  }
  Replayed replayed =
      by_roundings(*this, rows, false, [&](const std::vector<Rounding>& ways, RowRange some) {
        return RoundedOp(*this, ways.front(), some, ways.size() > 1 && !rounds_every_run).run();
      });
  Ensemble& values = replayed.values;
  if (with_noise && reference::kind_of(node.op) == reference::OpKind::Choice) {
    values.noisy.assign(choice_is_noise ? noisy_runs : 0, values.exact);
    for (size_t row = rows.begin; choice_is_noise && row < rows.end; ++row) {
      const Ranking own = ranking(row);
      for (size_t run = 0; run < values.noisy.size(); ++run) own.vary(run, values.noisy[run][row]);
    }
  }
  const bool adds_noise =
      with_noise && node.type.dtype != reference::Dtype::Integer && !reference::is_exact(node.op);
  return adds_noise ? add_own_noise(std::move(replayed), noisy_runs, seed, compute)
                    : std::move(values);
}

}  // namespace lockstep
