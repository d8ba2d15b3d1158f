#include <fmt/format.h>

#include "harness/faults/faults.hpp"
#include "harness/products/library.hpp"
#include "harness/trace/row_set.hpp"
#include "reference/codecs/scheme_rounding.hpp"

// An engine that quantises its weights or inputs, though nobody has said so.
namespace lockstep::faults {
namespace {

using reference::Scheme;
using Schemes = std::vector<std::optional<Scheme>>;

// None comes first.
Schemes conventions_of(std::initializer_list<std::string_view> texts) {
  Schemes all(1);
  for (const std::string_view text : texts) {
    for (const reference::SmallFloat* type :
         {Numerics().narrow_type(), &reference::half_float, &reference::brain_float})
      std::ranges::copy(reference::parse_scheme(text).conventions(type), std::back_inserter(all));
  }
  return all;
}

const Schemes& usual_for_weights() {
  static const Schemes all =
      conventions_of({"int8:channel", "int8:tensor", "uint8:tensor", "int8:32", "int8:64",
                      "fp8:channel", "fp8:tensor", "int4:32", "uint4:32", "uint4:128"});
  return all;
}

const Schemes& usual_for_inputs() {
  static const Schemes all =
      conventions_of({"int8:token", "int8:tensor", "uint8:token", "uint8:tensor", "int8:32",
                      "int8:64", "fp8:token", "fp8:tensor", "fp8:128"});
  return all;
}

// A guess's value is the index of the weights' scheme, and its variant that of the inputs'.
const std::optional<Scheme>& weights_of(const Guess& guess) {
  return usual_for_weights()[static_cast<size_t>(guess.value)];
}
const std::optional<Scheme>& inputs_of(const Guess& guess) {
  return usual_for_inputs()[guess.variant];
}

void suppose_quantised(Trial& trial, const Guess& guess, const Clue& clue) {
  trial.weight_scheme = weights_of(guess);
  if (const auto& scheme = inputs_of(guess); scheme && !trial.inputs.empty())
    quantise_input(*scheme, 0, trial, clue);
}

// On a few of the failing rows and outputs.
double squared_error_under(const Guess& guess, const Clue& clue) {
  constexpr size_t few_rows = 8;
  constexpr size_t few_outputs = 32;
  const RowRange rows{clue.actual.rows.begin,
                      std::min(clue.actual.rows.end, clue.actual.rows.begin + few_rows)};
  Trial trial(clue.node, clue.timeline, rows, clue.numerics, {1, &openblas_products});
  for (const size_t input : clue.node.inputs) {
    trial.inputs.push_back(trial.keep(clue.read(clue.graph[input].site, rows)));
    trial.ties.push_back(nullptr);
  }
  trial.outputs = {0, std::min(few_outputs, clue.actual.cols)};
  suppose_quantised(trial, guess, clue);
  const Matrix values = trial.evaluate();
  double sum = 0;
  for (size_t row = rows.begin; row < rows.end; ++row) {
    for (size_t i = 0; i < values.cols; ++i)
      sum += std::pow(values[row][i] - clue.actual[row][i], 2);
  }
  return sum;
}

// The two roundings' errors add up, so each scheme is sought while the other is held.
std::vector<Guess> likeliest_schemes(const Clue& clue) {
  const reference::CodedWeight* weight = reference::large_weights(clue.node.op);
  if (clue.exact == nullptr || !clue.inputs_are_recorded || weight == nullptr ||
      clue.numerics.has_schemes())
    return {};
  std::pair<double, Guess> best{squared_error_under({}, clue), {}};
  const auto try_each = [&](const Schemes& schemes, const auto& with) {
    for (size_t i = 0; i < schemes.size(); ++i) {
      const auto& scheme = schemes[i];
      if (scheme && scheme->narrow_type != clue.numerics.narrow_type()) continue;
      const Guess guess = with(i);
      if (const double error = squared_error_under(guess, clue); error < best.first)
        best = {error, guess};
    }
  };
  const auto try_inputs = [&] {
    if (!clue.node.inputs.empty())
      try_each(usual_for_inputs(), [&](size_t i) { return Guess{best.second.value, i}; });
  };
  try_inputs();
  const auto stored = weight->stored_type();
  if (!weight->makeup.scaled && (!stored || info(*stored).block_values == 1)) {
    try_each(usual_for_weights(), [&](size_t i) {
      return Guess{static_cast<double>(i), best.second.variant};
    });
    if (weights_of(best.second)) try_inputs();
  }
  return best.second == Guess() ? std::vector<Guess>() : std::vector{best.second};
}

std::string options_that_pass(const Guess& guess) {
  std::string options;
  if (const auto& scheme = weights_of(guess)) options += " --weights " + scheme->text("channel");
  if (const auto& scheme = inputs_of(guess)) options += " --activations " + scheme->text("token");
  return fmt::format("If it is meant to, give{}.", options);
}

}  // namespace

Matrix round_steps(const Scheme& scheme, const Timeline& timeline, Matrix& values) {
  const RowRange rows = values.rows;
  Matrix ties(rows, values.cols);
  for (size_t row = rows.begin; row < rows.end; row = timeline.step_of(row).end)
    reference::round_by(scheme, {row, std::min(timeline.step_of(row).end, rows.end)}, values, ties);
  return ties;
}

void quantise_input(const Scheme& scheme, size_t input, Trial& trial, const Clue& clue) {
  const RowRange own =
      reference::reads_history(trial.op, input) ? trial.inputs[input]->rows : trial.rows;
  const RowRange rows = scheme.joins_rows() ? trial.timeline.steps_of(own) : own;
  // A noisy run has inputs of its own, some of which land on other levels.
  Matrix values = RowSet(trial.inputs[input]->rows).contains(rows)
                      ? trial.inputs[input]->slice(rows)
                      : clue.read(clue.graph[clue.node.inputs[input]].site, rows);
  const Precision stored =
      numerics_at(clue.graph[clue.node.inputs[input]], clue.numerics).precision;
  // An input that no trace holds was rounded when it was stored, which may decide its level.
  if (!clue.inputs_are_recorded && (stored == Precision::Bf16 || stored == Precision::F16)) {
    for (double& value : values.values) value = round_to(stored, static_cast<float>(value));
  }
  trial.ties[input] = trial.keep(round_steps(scheme, trial.timeline, values));
  trial.replace(input, std::move(values));
}

std::vector<Fault> in_quantising() {
  std::vector sites = projections;
  sites.insert(sites.begin(), SiteKind::Embed);
  return {{.name = "quantised",
           .description = "quantises weights or inputs more coarsely than is declared",
           .advice = "If it is meant to, state how with --weights and --activations.",
           .shows_at = "a projection",
           .sites = sites,
           .needs = Needs::OtherEngine,
           .suppose = suppose_quantised,
           .guesses = likeliest_schemes,
           .advice_for = options_that_pass,
           .is_general = true}};
}

}  // namespace lockstep::faults
