// Values that overflow f16, or that are rounded to a narrower type than is declared.

#include "harness/causes/generators/generators.hpp"
#include "harness/causes/narrow_types.hpp"

namespace lockstep::generators {
namespace {

// A softmax gives NaN for an infinite score, and so does tanh(x) as (e^2x - 1) / (e^2x + 1). An
// eager attention works out the scores that it then masks, too.
void overflow_scores(bool sees_its_step, const Trial& trial, Matrix& out) {
  const reference::AttentionShape& shape = *reference::attention_shape(trial.op);
  const double highest = shape.cap == 0 ? f16_overflow * shape.scale
                                        : shape.cap * std::tanh(std::log(f16_overflow) / 2);
  for (size_t row = out.rows.begin; row < out.rows.end; ++row) {
    const auto visible = reference::visible_keys(
        shape, trial.call(), sees_its_step ? trial.timeline.step_mates(row).back() : row);
    for (size_t head = 0; head < shape.heads; ++head) {
      if (std::ranges::max(reference::head_scores(shape, (*trial.inputs[0])[row], *trial.inputs[1],
                                                  visible, head)) >= highest)
        std::ranges::fill(out[row].subspan(head * shape.value_dim(), shape.value_dim()), NAN);
    }
  }
}

Alteration followed_by(const std::function<void(const Trial&, Matrix& out)>& change) {
  return [change](Trial& trial) { trial.afterwards = std::bind_front(change, std::cref(trial)); };
}

void add_overflows(Suspect& suspect) {
  if (const auto* norm = reference::norm_of(suspect.fused_op(suspect.index))) {
    for (const bool is_summed : {true, false}) {
      suspect.add_to_fused(
          "fp16-overflow", is_summed ? "the sum of squares overflows" : "a square overflows",
          followed_by([is_summed, width = norm->gain.cols](const Trial& trial, Matrix& out) {
            overflow_squares(*trial.inputs[0], width, is_summed, out);
          }));
    }
    return;
  }
  for (const double beyond : {HUGE_VAL, 65504.0}) {
    suspect.add("fp16-overflow",
                std::isinf(beyond) ? "the result becomes infinite" : "the result is clamped",
                followed_by([beyond](const Trial&, Matrix& out) { overflow_result(out, beyond); }));
  }
  if (!reference::is_attention(suspect.node.op)) return;
  const bool is_capped = reference::attention_shape(suspect.node.op)->cap != 0;
  for (const bool sees_its_step : {false, true}) {
    suspect
        .add(
            "fp16-overflow",
            is_capped ? "exp() overflows in the soft cap" : "a score overflows before it is scaled",
            followed_by(std::bind_front(overflow_scores, sees_its_step)))
        .with_key(sees_its_step ? "masked" : "seen");
  }
}

void round_input(const NarrowType& type, size_t input, Trial& trial) {
  Matrix ties(trial.inputs[input]->rows, trial.inputs[input]->cols);
  trial.replace(input, type.round(*trial.inputs[input], &ties));
  trial.ties[input] = trial.keep(std::move(ties));
}

void round_cache(const NarrowType& type, Trial& trial) {
  for (size_t input = 0; input < trial.inputs.size(); ++input) {
    if (reference::reads_other_rows(trial.op, input)) round_input(type, input, trial);
  }
}

void round_factor(const NarrowType& type, Trial& trial) { round_input(type, 0, trial); }

void round_factor_in_small_steps(const NarrowType& type, Trial& trial) {
  constexpr size_t blas_rows = 32;
  const Matrix& unrounded = *trial.inputs[0];
  round_factor(type, trial);
  trial.change_input(0, [&](Matrix& values) {
    for (size_t row = trial.rows.begin; row < trial.rows.end; ++row) {
      if (trial.timeline.step_of(row).size() >= blas_rows)
        std::ranges::copy(unrounded[row], values[row].begin());
    }
  });
}

void round_both_factors(const NarrowType& type, Trial& trial) {
  round_factor(type, trial);
  trial.misread = [weight = *reference::output_weights(trial.op), &type](RowRange rows) {
    return type.round(weight.decode(rows));
  };
}

void round_results(const NarrowType& type, Trial& trial) {
  trial.more_noise = [&type](Matrix noise) {
    for (double& value : noise.values) value = type.roundoff * std::abs(value);
    return noise;
  };
  if (type.grid != Grid::Fp8) trial.numerics.precision = parse_precision(type.name);
  trial.numerics.eager_attention = true;
}

void add_roundings(Suspect& suspect, const NarrowType& type) {
  const reference::Op& op = suspect.node.op;
  const auto add = [&](const char* what, void (*round)(const NarrowType&, Trial&)) -> Hypothesis& {
    return suspect.add("precision-lower", what, std::bind_front(round, std::cref(type)))
        .with_value(static_cast<double>(&type - narrow_types.data()));
  };
  const bool is_stored = type.grid != Grid::Tf32 && type.grid != Grid::Q8_K;
  if (is_stored && reference::reads_cache(op)) add("the cache is rounded", round_cache);
  if (suspect.is_the_failing_site() && reference::output_weights(op) != nullptr) {
    add("the product's input is rounded", round_factor);
    add("the product's input is rounded in steps of under 32 rows, as in llama.cpp",
        round_factor_in_small_steps);
    if (type.roundoff > 0) add("the product's input and weights are rounded", round_both_factors);
  }
  // Any small fault is within the noise of a coarser type, so the values must be of that type.
  if (is_stored && type.roundoff > 0 && type.round(suspect.actual).values == suspect.actual.values)
    add("the results are rounded", round_results).only_adds_noise = true;
}

}  // namespace

void in_precision(Suspect& suspect) {
  const reference::Node& node = suspect.node;
  if (node.type.dtype == reference::Dtype::Integer || reference::is_exact(node.op)) return;
  add_overflows(suspect);
  if (reference::formula_of(node.op) != nullptr) return;  // which states its types step by step
  for (const NarrowType& type : narrow_types) {
    if (type.roundoff == 0 || type.roundoff > info(suspect.numerics.precision).roundoff)
      add_roundings(suspect, type);
  }
}

}  // namespace lockstep::generators
