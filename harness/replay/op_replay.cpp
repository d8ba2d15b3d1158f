#include "harness/replay/op_replay.hpp"

#include <algorithm>

#include "harness/findings/cell.hpp"
#include "harness/replay/choices.hpp"
#include "harness/trace/row_set.hpp"

namespace lockstep {
namespace {

void append(Replayed& whole, Replayed part) {
  if (whole.values.exact.values.empty()) {
    whole = std::move(part);
    return;
  }
  // Rows that round in one known way may have no noisy runs, where other rows have.
  const size_t runs = std::max(whole.values.noisy.size(), part.values.noisy.size());
  while (whole.values.noisy.size() < runs)
    whole.values.noisy.push_back(Matrix(whole.values.run(0)));
  for (size_t run = 0; run < runs; ++run) whole.values.noisy[run].append(part.values.run(run));
  whole.noise.append(part.noise);
  whole.values.exact.append(part.values.exact);
}

// An epoch is a stretch of rows that all see a mixed cache in the same state.
size_t end_of_epoch(const Timeline& timeline, size_t first, size_t end) {
  int32_t next_event = INT32_MAX;
  for (const Quantization& event : timeline.quantizations()) {
    if (event.step > timeline[first].step) next_event = std::min(next_event, event.step);
  }
  size_t row = first + 1;
  while (row < end && timeline[row].step < next_event) ++row;
  return row;
}

double rms_of(std::span<const double> values) {
  double sum = 0;
  for (const double value : values) sum += std::isfinite(value) ? value * value : 0;
  return std::sqrt(sum / static_cast<double>(values.size()));
}

// Values near the op's own have its noise, and those far from them are off by the same share.
Matrix noise_of_other_values(const Matrix& values, const Matrix& own, Matrix noise) {
  for (size_t row = values.rows.begin; row < values.rows.end; ++row) {
    const double size = rms_of(values[row]);
    const double own_size = rms_of(own[row]);
    if (own_size == 0 || size == 0) continue;
    const double share = rms_of(noise[row]) / own_size;
    for (size_t i = 0; i < values.cols; ++i) {
      const double moved =
          std::min(std::abs(values[row][i] - own[row][i]), std::hypot(size, values[row][i]));
      if (double& one = noise[row][i]; one != not_judged && std::isfinite(moved))
        one = std::hypot(one * std::min(1.0, size / own_size), share * moved);
    }
  }
  return noise;
}

// The op under one way of rounding.
class Attempt {
 public:
  // In a span, nothing shows which of several ways the engine took. With `is_one_of_several`, the
  // noisy runs therefore start from unrounded inputs, so that the noise covers the difference.
  Attempt(const OpReplay& op, const Rounding& rounding, RowRange rows, bool is_one_of_several)
      : op_(op),
        rounding_(rounding),
        rows_(rows),
        rounded_(op.inputs.size()),
        spreads_(op.inputs.size()) {
    for (size_t i = 0; i < op.inputs.size(); ++i) {
      const RowRounding how = rounding_of_input(i);
      if (how.grid == Grid::Exact && how.scheme == nullptr) continue;
      // A fit needs values that follow its parameter smoothly, which rounded ones do not.
      if (how.scheme != nullptr && is_one_of_several && !op.with_noise && !op.inputs_are_recorded)
        continue;
      const RowRange given = op.inputs[i]->exact.rows;
      RowRange needed = is_cached(i) ? given : rows;
      if (how.scheme != nullptr && how.scheme->joins_rows()) {
        const RowRange steps = op.timeline.steps_of(needed);
        needed = {std::max(given.begin, steps.begin), std::min(given.end, steps.end)};
      }
      SpanValues source{op.inputs[i]->exact.slice(needed), {}};
      for (const Matrix& run : op.inputs[i]->noisy) source.noisy.push_back(run.slice(needed));
      for (size_t run = 0; op.rounds_every_run && run < source.noisy.size(); ++run)
        source.noisy[run] = RoundedRows({source.noisy[run], {}}, how, op.compute).values().exact;
      if (is_one_of_several && op.with_noise && source.noisy.empty())
        source.noisy.assign(op.noisy_runs, source.exact);
      rounded_[i].emplace(std::move(source), how, op.compute);
      if (!op.rounds_every_run) rounded_[i]->vary_errors(op.inputs[i]->exact, i);
    }
  }

  // Where a few keys take all the attention, a head's error across a span is nearly one random
  // number, whose size the noisy runs may all miss by chance. So half of the spread of Q and K also
  // goes through the noise formula, as a floor.
  void add_spread_of_queries_and_keys() {
    if (!reference::reads_cache(op_.node.op)) return;
    // Inputs in 8 bits give all the runs the same error, which is then only one sample.
    const bool is_one_sample = op_.numerics.ggml_kernels ||
                               op_.numerics.precision == Precision::Q8 || op_.numerics.activations;
    for (size_t i = 0; i < 2; ++i) {
      if (op_.inputs[i]->noisy.empty() || (rounded_[i] && rounded_[i]->ties())) continue;
      spreads_[i] = spread_of(input(i));
      for (double& value : spreads_[i]->values) value /= is_one_sample ? 1 : 2;
    }
    // There the rounding of V stands for that of one sum, which no number of keys averages out.
    if (reference::attention_shape(op_.node.op)->weighs_latent && !op_.inputs[2]->noisy.empty())
      spreads_[2] = spread_of(input(2));
  }

  std::optional<Replayed> run_if_right(const Matrix& actual) const {
    if (op_.alteration || !op_.with_noise || noisy_runs() > 0 || rounding_.weights)
      return std::nullopt;
    const auto trial = prepare(rows_, {});
    auto both =
        predict_if_right(trial->op, trial->call(), actual, trial->numerics, rounding_, trial->ties);
    if (!both) return std::nullopt;
    return Replayed{{std::move(both->first), {}}, std::move(both->second)};
  }

  Replayed run() {
    const std::optional<MixedCache>& mixed = op_.numerics.cache.mixed;
    if (!reference::reads_cache(op_.node.op) || !mixed || !mixed->applies_to(op_.node.site.layer))
      return run_epoch(rows_);
    Replayed whole;
    for (RowRange epoch{0, rows_.begin}; epoch.end < rows_.end;) {
      epoch = {epoch.end, end_of_epoch(op_.timeline, epoch.end, rows_.end)};
      for (size_t i = 1; i < rounded_.size(); ++i) {
        rounded_[i]->age(op_.timeline, op_.timeline[epoch.begin].step,
                         grid_of(i == 1 ? mixed->keys : mixed->values));
      }
      append(whole, run_epoch(epoch));
    }
    return whole;
  }

 private:
  bool is_cached(size_t input) const { return reference::reads_history(op_.node.op, input); }

  RowRounding rounding_of_input(size_t input) const {
    if (input < rounding_.schemes.size() && rounding_.schemes[input]) {
      return {.heads = reference::reads_cache(op_.node.op) && input < 2 ? op_.keys : HeadLayout(),
              .has_ties = true,
              .scheme = &*rounding_.schemes[input],
              .timeline = &op_.timeline};
    }
    if (!reference::reads_cache(op_.node.op)) {
      return {.grid = input == 0 ? rounding_.input : Grid::Exact,
              .has_ties = rounding_.input >= Grid::Q8_0};
    }
    const reference::AttentionShape& shape = *reference::attention_shape(op_.node.op);
    const bool values = input == 2;
    const WeightType type = values ? op_.numerics.value_type() : op_.numerics.cache.type;
    const Grid cached = grid_of(type) == Grid::Exact ? rounding_.unrounded_cache : grid_of(type);
    const QueryScaling scaling = input == 0 ? rounding_.query_scaling : QueryScaling::After;
    return {.grid = input == 0 ? rounding_.input : cached,
            .heads = values ? HeadLayout() : op_.keys,
            .rotation = values ? rounding_.value_rotation : rounding_.key_rotation,
            .scale = scaling == QueryScaling::After ? 1 : shape.scale,
            .rounds_factors = scaling == QueryScaling::InSameType,
            .has_ties = rounding_.has_cache_ties || scaling == QueryScaling::Before};
  }

  const SpanValues& input(size_t index) const {
    return rounded_[index] ? rounded_[index]->values() : *op_.inputs[index];
  }

  // Of the exact inputs, or of a noisy run's.
  std::unique_ptr<Trial> prepare(RowRange rows, std::optional<size_t> run) const {
    auto trial = std::make_unique<Trial>(op_.node, op_.timeline, rows, op_.numerics, op_.compute);
    for (size_t i = 0; i < rounded_.size(); ++i) {
      trial->inputs.push_back(run ? &input(i).run(*run) : &input(i).exact);
      trial->ties.push_back(rounded_[i] ? rounded_[i]->ties() : nullptr);
      if (spreads_[i]) trial->ties.back() = &*spreads_[i];
    }
    trial->weight_scheme = rounding_.weights;
    if (op_.alteration) op_.alteration(*trial);
    return trial;
  }

  size_t noisy_runs() const {
    size_t runs = 0;
    for (size_t i = 0; i < rounded_.size(); ++i) runs = std::max(runs, input(i).noisy.size());
    return runs;
  }

  // A product takes all the runs as more rows, and so decodes its weights once. That leaves the
  // trial's op as it was evaluated.
  SpanValues evaluate_stacked(Trial& trial) const {
    const RowRange rows = trial.rows;
    const RowRange stacked{0, rows.size() * (1 + noisy_runs())};
    Trial all(op_.node, op_.timeline, stacked, op_.numerics, op_.compute);
    for (size_t i = 0; i < rounded_.size(); ++i) {
      Matrix x = input(i).exact.slice(rows);
      for (size_t run = 0; run < noisy_runs(); ++run) x.append(input(i).run(run).slice(rows));
      x.rows = stacked;
      all.inputs.push_back(all.keep(std::move(x)));
    }
    all.weight_scheme = rounding_.weights;
    const Matrix y = all.evaluate();
    trial.op = all.op;
    const auto part = [&](size_t place) {
      Matrix own = y.slice({place * rows.size(), (place + 1) * rows.size()});
      own.rows = rows;
      return own;
    };
    SpanValues values{part(0), {}};
    for (size_t run = 0; run < noisy_runs(); ++run) values.noisy.push_back(part(1 + run));
    return values;
  }

  SpanValues evaluate_runs(Trial& trial) const {
    const size_t runs = op_.with_noise ? noisy_runs() : 0;
    const size_t cols =
        std::max(op_.node.type.row().cols(), op_.inputs.empty() ? 0 : input(0).exact.cols);
    if (reference::multiplies_by_weights(op_.node.op) && runs > 0 && !op_.alteration &&
        trial.rows.size() <= RowSet::rows_per_part((1 + runs) * cols))
      return evaluate_stacked(trial);
    SpanValues values{trial.evaluate(), {}};
    for (size_t run = 0; run < runs; ++run)
      values.noisy.push_back(prepare(trial.rows, run)->evaluate());
    return values;
  }

  Replayed run_epoch(RowRange rows) const {
    const auto trial = prepare(rows, {});
    Replayed replayed{evaluate_runs(*trial), {}};
    if (!op_.with_noise) return replayed;
    const Matrix& exact = replayed.values.exact;
    const Matrix& own = trial->instead ? trial->formula() : exact;
    replayed.noise =
        op_.node.type.dtype == reference::Dtype::Integer
            ? Matrix(own.rows, own.cols)
            : predict_noise(trial->op, trial->call(), own, trial->numerics, rounding_, trial->ties);
    if (trial->instead)
      replayed.noise =
          noise_of_other_values(exact, trial->wanted_of(own), trial->wanted_of(replayed.noise));
    if (trial->more_noise) {
      const Matrix more = trial->more_noise(exact);
      for (size_t i = 0; i < more.values.size(); ++i) {
        if (replayed.noise.values[i] != not_judged) replayed.noise.values[i] += more.values[i];
      }
    }
    for (const size_t index : trial->unsure) replayed.noise.values[index] = not_judged;
    return replayed;
  }

  const OpReplay& op_;
  const Rounding& rounding_;
  RowRange rows_;
  std::vector<std::optional<RoundedRows>> rounded_;  // by input
  std::vector<std::optional<Matrix>> spreads_;
};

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
  Attempt attempt(op, way, rows, false);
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
  if (op.may_screen) quick = Attempt(op, ways.front(), rows, false).run_if_right(actual);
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

// Whether Q, K or V was recorded with more bits than the engine's 16.
bool has_finer_inputs(const OpReplay& op) {
  const Precision type = op.numerics.precision;
  if ((type != Precision::F16 && type != Precision::Bf16) || !op.inputs_are_recorded ||
      reference::kind_of(op.node.op) != reference::OpKind::Attention)
    return false;
  const auto is_finer = [&](double value) {
    return round_to(type, static_cast<float>(value)) != value && !std::isnan(value);
  };
  return std::ranges::any_of(op.inputs, [&](const SpanValues* input) {
    return std::ranges::any_of(input->exact.values, is_finer);
  });
}

// transformers keeps some results in f32, such as a residual or a gated norm's, that another engine
// stores in its 16 bits. A row shows that by having no finer value.
void allow_for_narrow_storage(const OpReplay& op, const Matrix& actual, Replayed& replayed) {
  const Precision type = op.numerics.precision;
  if ((type != Precision::F16 && type != Precision::Bf16) || !op.with_noise ||
      op.node.type.dtype != reference::Dtype::F32 || !reference::has_steps(op.node.op))
    return;
  const auto is_narrow = [&](double value) {
    return round_to(type, static_cast<float>(value)) == value;
  };
  const double roundoff = storage_roundoff(op.numerics);
  for (size_t row = replayed.noise.rows.begin; row < replayed.noise.rows.end; ++row) {
    if (!std::ranges::all_of(actual[row], is_narrow)) continue;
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
    append(whole, replay(ways, alike));
  }
  return whole;
}

}  // namespace

HeadLayout key_layout(const reference::Node& node, const AlignedTrace& trace) {
  const reference::AttentionShape* attention = reference::attention_shape(node.op);
  if (attention == nullptr || attention->has_engines_order) return {};
  return {attention->head_dim, trace.stored_order(), trace.wanted_order()};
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

Replayed OpReplay::coarsest(RowRange rows) const {
  return by_roundings(*this, rows, false, [&](const std::vector<Rounding>& ways, RowRange some) {
    return Attempt(*this, ways.front(), some, false).run();
  });
}

SpanValues OpReplay::unseen(RowRange rows, uint64_t seed) const {
  const auto is_noisy = [](const SpanValues* input) { return !input->noisy.empty(); };
  if (with_noise && reference::is_exact(node.op) && std::ranges::none_of(inputs, is_noisy)) {
    OpReplay plain = *this;
    plain.with_noise = false;
    return plain.unseen(rows, seed);
  }
  Replayed replayed =
      by_roundings(*this, rows, false, [&](const std::vector<Rounding>& ways, RowRange some) {
        return Attempt(*this, ways.front(), some, ways.size() > 1).run();
      });
  SpanValues& values = replayed.values;
  if (with_noise && reference::kind_of(node.op) == reference::OpKind::Choice) {
    values.noisy.assign(choice_is_noise ? noisy_runs : 0, values.exact);
    for (size_t row = rows.begin; choice_is_noise && row < rows.end; ++row) {
      const Ranking own = ranking(row);
      for (size_t run = 0; run < values.noisy.size(); ++run) own.vary(run, values.noisy[run][row]);
    }
  }
  const bool adds_noise =
      with_noise && node.type.dtype != reference::Dtype::Integer && !reference::is_exact(node.op);
  return adds_noise ? continue_span(std::move(replayed), noisy_runs, seed) : std::move(values);
}

}  // namespace lockstep
