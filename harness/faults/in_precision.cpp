#include <algorithm>
#include <numeric>

#include "harness/faults/faults.hpp"
#include "harness/numerics/grid.hpp"
#include "reference/codecs/dequantize.hpp"

// Faults of range and precision, which any op may have.
namespace lockstep::faults {
namespace {

constexpr double f16_overflow = 65520;  // the least that rounds to infinity

std::optional<engine::Rows> result_of(const engine::Op& op) {
  return std::visit(
      [](const auto& one) -> std::optional<engine::Rows> {
        if constexpr (requires { one.out; }) return one.out;
        return {};
      },
      op);
}

void overflow_result(Matrix& values, double beyond) {
  for (double& value : values.values) {
    if (std::abs(value) >= f16_overflow) value = std::copysign(beyond, value);
  }
}

// Dividing by an infinite norm leaves zeros.
void overflow_squares(const Matrix& input, size_t width, bool summed, Matrix& out) {
  for (size_t row = out.rows.begin; row < out.rows.end; ++row) {
    for (size_t start = 0; start < out.cols; start += width) {
      double held = 0;
      for (const double x : input[row].subspan(start, width))
        held = summed ? held + x * x : std::max(held, x * x);
      if (held >= f16_overflow) std::ranges::fill(out[row].subspan(start, width), 0);
    }
  }
}

void plant_overflow(engine::Op& op, Planting& planting) {
  if (const auto* norm = std::get_if<engine::RmsNorm>(&op)) {
    planting.then_change(norm->out,
                         [input = planting.read(norm->in), width = norm->gain.cols](Matrix& out) {
                           overflow_squares(input, width, true, out);
                         });
  } else if (const auto result = result_of(op)) {
    planting.then_change(*result, [](Matrix& out) { overflow_result(out, INFINITY); });
  }
}

enum Overflowing : size_t { Result, ClampedResult, SumOfSquares, Square, RawScore, SoftCap };

void overflow_in_norm(reference::RmsNorm& op, Trial& trial, const Guess& guess,
                      const Clue& /*clue*/) {
  trial.afterwards = [&trial, &op, guess](Matrix& out) {
    overflow_squares(*trial.inputs[0], op.gain.cols, guess.variant == SumOfSquares, out);
  };
}

// A softmax gives NaN for an infinite score, and so does tanh(x) as (e^2x - 1) / (e^2x + 1).
void overflow_in_attention(reference::Attention& op, Trial& trial, const Guess& guess,
                           const Clue& /*clue*/) {
  const double cap = op.shape.cap;
  const double highest = guess.variant == RawScore
                             ? reference::soft_cap(f16_overflow * op.shape.scale, cap)
                             : cap * std::tanh(std::log(f16_overflow) / 2);
  // An eager attention works out the scores that it then masks, too.
  trial.afterwards = [&op, &trial, highest, sees_its_step = guess.value != 0](Matrix& out) {
    for (size_t row = out.rows.begin; row < out.rows.end; ++row) {
      const auto visible = reference::visible_keys(
          op.shape, trial.call(), sees_its_step ? trial.timeline.step_mates(row).back() : row);
      for (size_t head = 0; head < op.shape.heads; ++head) {
        if (std::ranges::max(reference::head_scores(op.shape, (*trial.inputs[0])[row],
                                                    *trial.inputs[1], visible, head)) >= highest)
          std::ranges::fill(out[row].subspan(head * op.shape.value_dim(), op.shape.value_dim()),
                            NAN);
      }
    }
  };
}

void overflow(Trial& trial, const Guess& guess, const Clue& clue) {
  if (guess.variant >= RawScore)
    return suppose_in<reference::Attention, overflow_in_attention>(trial, guess, clue);
  if (guess.variant >= SumOfSquares)
    return suppose_in<reference::RmsNorm, overflow_in_norm>(trial, guess, clue);
  trial.afterwards = [guess](Matrix& out) {
    overflow_result(out, guess.variant == Result ? INFINITY : 65504);
  };
}

std::vector<Guess> what_overflows(const Clue& clue) {
  if (std::ranges::count(norms, clue.node.role) > 0) return {{0, SumOfSquares}, {0, Square}};
  std::vector<Guess> guesses{{0, Result}, {0, ClampedResult}};
  if (clue.node.role != SiteKind::AttnContext) return guesses;
  for (const double sees_its_step : {0, 1})
    guesses.push_back(
        {sees_its_step, reference::attention_shape(clue.node.op)->cap == 0 ? RawScore : SoftCap});
  return guesses;
}

struct Coarse {
  std::string_view name;
  Grid grid;
  double roundoff;  // 0 for blocks
};

constexpr auto coarse_types = std::to_array<Coarse>({{"f16", Grid::F16, 0x1p-11},
                                                     {"bf16", Grid::Bf16, 0x1p-8},
                                                     {"fp8", Grid::Fp8, 0x1p-4},
                                                     {"tf32", Grid::Tf32, 0x1p-11},
                                                     {"q8_0", Grid::Q8_0, 0},
                                                     {"q8_k", Grid::Q8_K, 0},
                                                     {"q4_0", Grid::Q4_0, 0}});

enum Rounded : size_t { Cache, Inputs, InputsAndWeights, Results, InputsOfSmallSteps };

Matrix on_grid(Grid grid, Matrix values, Matrix* ties = nullptr) {
  for (size_t row = values.rows.begin; row < values.rows.end; ++row)
    round_to_grid(grid, values[row], ties != nullptr ? (*ties)[row] : std::span<double>());
  return values;
}

void plant_coarse(engine::Op& op, Planting& planting) {
  const auto is_coarser = [&](const Coarse& type) {
    return type.roundoff > info(planting.precision).roundoff;
  };
  const Coarse& type = std::isnan(planting.value)
                           ? *std::ranges::find_if(coarse_types, is_coarser)
                           : coarse_types.at(static_cast<size_t>(planting.value));
  const auto* product = std::get_if<engine::Linear>(&op);
  if (const auto* store = std::get_if<engine::Store>(&op)) {
    planting.write(store->in, on_grid(type.grid, planting.read(store->in)));
  } else if (product != nullptr && type.roundoff == 0) {
    const Matrix input = planting.read(product->in);
    planting.write(product->in, on_grid(type.grid, input));
    planting.then_change(product->in, [input](Matrix& in) { in = input; });
  } else if (const auto result = result_of(op);
             result && !std::holds_alternative<engine::Attention>(op)) {
    planting.then_change(*result, [&type](Matrix& out) { out = on_grid(type.grid, out); });
  }
}

void round_input(Trial& trial, size_t input, Grid grid) {
  Matrix ties(trial.inputs[input]->rows, trial.inputs[input]->cols);
  trial.replace(input, on_grid(grid, *trial.inputs[input], &ties));
  trial.ties[input] = trial.keep(std::move(ties));
}

void coarse(Trial& trial, const Guess& guess, const Clue& /*clue*/) {
  const Coarse& type = coarse_types.at(static_cast<size_t>(guess.value));
  if (guess.variant == Results) {
    trial.more_noise = [&type](Matrix noise) {
      for (double& value : noise.values) value = type.roundoff * std::abs(value);
      return noise;
    };
    if (type.grid != Grid::Fp8) trial.numerics.precision = parse_precision(type.name);
    trial.numerics.eager_attention = true;
  }
  for (size_t input = 0; guess.variant == Cache && input < trial.inputs.size(); ++input) {
    if (reference::reads_history(trial.op, input)) round_input(trial, input, type.grid);
  }
  const reference::CodedWeight* weights = reference::output_weights(trial.op);
  if (weights == nullptr || guess.variant == Cache || guess.variant == Results) return;
  const Matrix& unrounded = *trial.inputs[0];
  round_input(trial, 0, type.grid);
  if (guess.variant == InputsOfSmallSteps) {
    constexpr size_t blas_rows = 32;
    Matrix mixed = *trial.inputs[0];
    for (size_t row = trial.rows.begin; row < trial.rows.end; ++row) {
      if (trial.timeline.step_of(row).size() >= blas_rows)
        std::ranges::copy(unrounded[row], mixed[row].begin());
    }
    trial.replace(0, std::move(mixed));
  }
  if (guess.variant != InputsAndWeights) return;
  trial.misread = [weight = *weights, &type](RowRange rows) {
    return on_grid(type.grid, weight.decode(rows));
  };
}

std::vector<Guess> what_is_rounded(const Clue& clue) {
  std::vector<Guess> guesses;
  for (const Guess& choice : each_of(coarse_types.size())) {
    const Coarse& type = coarse_types.at(static_cast<size_t>(choice.value));
    if (type.roundoff > 0 && type.roundoff <= info(clue.numerics.precision).roundoff) continue;
    const bool is_stored = type.grid != Grid::Tf32 && type.grid != Grid::Q8_K;
    if (is_stored && reference::reads_history(clue.node.op, 1))
      guesses.push_back({choice.value, Cache});
    if (clue.exact != nullptr && reference::output_weights(clue.node.op) != nullptr) {
      guesses.insert(guesses.end(), {{choice.value, Inputs}, {choice.value, InputsOfSmallSteps}});
      if (type.roundoff > 0) guesses.push_back({choice.value, InputsAndWeights});
    }
    // Any small fault is within the noise of a coarser type, so the values must be of that type.
    if (is_stored && type.roundoff > 0 &&
        on_grid(type.grid, clue.actual).values == clue.actual.values)
      guesses.push_back({choice.value, Results, true});
  }
  return guesses;
}

}  // namespace

std::vector<Fault> in_precision() {
  std::vector anywhere = {SiteKind::AttnContext};
  for (const SiteInfo& site : site_table) {
    const bool is_of_experts =
        site.kind >= SiteKind::ExpertChoice && site.kind <= SiteKind::ExpertsSum;
    if (site.kind >= SiteKind::Embed && site.kind != anywhere.front() && !is_of_experts)
      anywhere.push_back(site.kind);
  }
  std::vector<std::string_view> names(coarse_types.size());
  std::ranges::transform(coarse_types, names.begin(), &Coarse::name);
  return {
      {.name = "fp16-overflow",
       .description = "stores a value above 65504 in f16",
       .advice = "Keep this value in f32 or bf16, or scale it down first.",
       .shows_at = "any site",
       .sites = anywhere,
       .plant = plant_overflow,
       .suppose = overflow,
       .guesses = what_overflows,
       .variants = {"the result becomes infinite", "the result is clamped",
                    "the sum of squares overflows", "a square overflows",
                    "a score overflows before it is scaled", "exp() overflows in the soft cap"}},
      {.name = "precision-lower",
       .description = "is right for a coarser precision than it is held to",
       .advice = "If that is meant, say so with --precision, --kv or --profile.",
       .shows_at = "any site",
       .sites = anywhere,
       .parameter = {{.name = "type", .kind = Parameter::Kind::Choice, .choices = names}},
       .plant = plant_coarse,
       .first_site_only = true,
       .suppose = coarse,
       .guesses = what_is_rounded,
       .variants = {"the cache is rounded", "the product's input is rounded",
                    "the product's input and weights are rounded", "the results are rounded",
                    "the product's input is rounded in steps of under 32 rows, as in llama.cpp"}},
  };
}

}  // namespace lockstep::faults
