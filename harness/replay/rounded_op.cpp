#include "harness/replay/rounded_op.hpp"

#include "harness/trace/row_set.hpp"

namespace lockstep {
namespace {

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

}  // namespace

RoundedOp::RoundedOp(const OpReplay& op, const Rounding& rounding, RowRange rows,
                     bool is_one_of_several)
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
    RowRange needed = reference::reads_other_rows(op.node.op, i) ? given : rows;
    if (how.scheme != nullptr && how.scheme->joins_rows()) {
      const RowRange steps = op.timeline_of(i).steps_of(needed);
      needed = {std::max(given.begin, steps.begin), std::min(given.end, steps.end)};
    }
    Ensemble source{op.inputs[i]->exact.slice(needed), {}};
    for (const Matrix& run : op.inputs[i]->noisy) source.noisy.push_back(run.slice(needed));
    for (size_t run = 0; op.rounds_every_run && run < source.noisy.size(); ++run)
      source.noisy[run] = RoundedRows({source.noisy[run], {}}, how, op.compute).values().exact;
    if (is_one_of_several && op.with_noise && source.noisy.empty())
      source.noisy.assign(op.noisy_runs, source.exact);
    rounded_[i].emplace(std::move(source), how, op.compute);
    if (!op.rounds_every_run) rounded_[i]->vary_errors(op.inputs[i]->exact, i, op.compute);
  }
}

void RoundedOp::add_spread_of_queries_and_keys() {
  if (!reference::reads_cache(op_.node.op)) return;
  // Inputs in 8 bits give all the runs the same error, which is then only one sample.
  const bool is_one_sample = op_.numerics.ggml_kernels || op_.numerics.precision == Precision::Q8 ||
                             op_.numerics.activations;
  for (size_t i = 0; i < 2; ++i) {
    if (op_.inputs[i]->noisy.empty() || (rounded_[i] && rounded_[i]->ties())) continue;
    spreads_[i] = input(i).spread();
    for (double& value : spreads_[i]->values) value /= is_one_sample ? 1 : 2;
  }
  // There the rounding of V stands for that of one sum, which no number of keys averages out.
  if (reference::attention_shape(op_.node.op)->weighs_latent && !op_.inputs[2]->noisy.empty())
    spreads_[2] = input(2).spread();
}

std::optional<Replayed> RoundedOp::run_if_right(const Matrix& actual) const {
  if (op_.alteration || !op_.with_noise || noisy_runs() > 0 || rounding_.weights)
    return std::nullopt;
  const auto trial = prepare(rows_, {});
  auto both =
      predict_if_right(trial->op, trial->call(), actual, trial->numerics, rounding_, trial->ties);
  if (!both) return std::nullopt;
  return Replayed{{std::move(both->first), {}}, std::move(both->second)};
}

Replayed RoundedOp::run() {
  const std::optional<MixedCache>& mixed = op_.numerics.cache.mixed;
  if (!reference::reads_cache(op_.node.op) || op_.other_stream != nullptr || !mixed ||
      !mixed->applies_to(op_.node.site.layer))
    return run_epoch(rows_);
  Replayed whole;
  for (RowRange epoch{0, rows_.begin}; epoch.end < rows_.end;) {
    epoch = {epoch.end, end_of_epoch(op_.timeline, epoch.end, rows_.end)};
    for (size_t i = 1; i < rounded_.size(); ++i) {
      rounded_[i]->age(op_.timeline, op_.timeline[epoch.begin].step,
                       grid_of(i == 1 ? mixed->keys : mixed->values));
    }
    whole.append(run_epoch(epoch));
  }
  return whole;
}

RowRounding RoundedOp::rounding_of_input(size_t input) const {
  if (input < rounding_.schemes.size() && rounding_.schemes[input]) {
    return {.heads = reference::reads_cache(op_.node.op) && input < 2 ? op_.keys : HeadLayout(),
            .has_ties = true,
            .scheme = &*rounding_.schemes[input],
            .timeline = &op_.timeline_of(input)};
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

// Of the exact inputs, or of a noisy run's.
std::unique_ptr<Trial> RoundedOp::prepare(RowRange rows, std::optional<size_t> run) const {
  auto trial = std::make_unique<Trial>(op_.node, op_.timeline, rows, op_.numerics, op_.compute);
  for (size_t i = 0; i < rounded_.size(); ++i) {
    trial->inputs.push_back(run ? &input(i).run(*run) : &input(i).exact);
    trial->ties.push_back(rounded_[i] ? rounded_[i]->ties() : nullptr);
    if (spreads_[i]) trial->ties.back() = &*spreads_[i];
  }
  trial->other_stream = op_.other_stream;
  trial->run = run;
  trial->weight_scheme = rounding_.weights;
  if (op_.alteration) op_.alteration(*trial);
  return trial;
}

size_t RoundedOp::noisy_runs() const {
  size_t runs = 0;
  for (size_t i = 0; i < rounded_.size(); ++i) runs = std::max(runs, input(i).noisy.size());
  return runs;
}

// A product takes all the runs as more rows, and so decodes its weights once. That leaves the
// trial's op as it was evaluated.
Ensemble RoundedOp::evaluate_stacked(Trial& trial) const {
  const RowRange rows = trial.rows;
  const RowRange stacked{0, rows.size() * (1 + noisy_runs())};
  Trial all(op_.node, op_.timeline, stacked, op_.numerics, op_.compute);
  for (size_t i = 0; i < rounded_.size(); ++i) {
    Matrix x({}, input(i).exact.cols);
    x.values.reserve(stacked.size() * x.cols);
    x.stack(input(i).exact, rows);
    for (size_t run = 0; run < noisy_runs(); ++run) x.stack(input(i).run(run), rows);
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
  Ensemble values{{}, std::vector<Matrix>(noisy_runs())};
  op_.compute.for_each({0, 1 + noisy_runs()}, [&](size_t place) {
    (place == 0 ? values.exact : values.noisy[place - 1]) = part(place);
  });
  return values;
}

Ensemble RoundedOp::evaluate_runs(Trial& trial) const {
  const size_t runs = op_.with_noise ? noisy_runs() : 0;
  const size_t cols =
      std::max(op_.node.type.row().cols(), op_.inputs.empty() ? 0 : input(0).exact.cols);
  if (reference::multiplies_by_weights(op_.node.op) && runs > 0 && !op_.alteration &&
      trial.rows.size() <= RowSet::rows_per_part((1 + runs) * cols))
    return evaluate_stacked(trial);
  Ensemble values{trial.evaluate(), {}};
  for (size_t run = 0; run < runs; ++run)
    values.noisy.push_back(prepare(trial.rows, run)->evaluate());
  return values;
}

Replayed RoundedOp::run_epoch(RowRange rows) const {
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

}  // namespace lockstep
