// Values that are quantised on their way into any op, or out of it. For the inputs and weights of
// products, faults/in_quantising.cpp also finds the option that declares it.

#include <fmt/format.h>

#include "harness/changes/key_rule.hpp"
#include "harness/changes/orders.hpp"
#include "harness/numerics/noise.hpp"
#include "reference/codecs/scheme_rounding.hpp"

namespace lockstep::changes {
namespace {

using reference::Scheme;

constexpr auto usual_schemes = std::to_array<std::string_view>(
    {"int8:token", "int8:tensor", "int8:32", "fp8:tensor:scale=1", "fp8_e5m2:tensor:scale=1",
     "fp8:token", "fp8:tensor", "int4:token", "int4:tensor", "int4:32"});

// With those that give each head a scale.
std::vector<Scheme> schemes_for(const reference::Node& node, const reference::Graph& graph) {
  const size_t width = head_width(node, graph);
  std::vector<Scheme> schemes;
  for (const std::string_view text : usual_schemes) {
    schemes.push_back(reference::parse_scheme(text));
    if (width == node.type.row().cols() || !text.ends_with(":token")) continue;
    schemes.push_back(schemes.back());
    schemes.back().block_cols = width;
  }
  return schemes;
}

bool has_unit_scale(const Scheme& scheme) { return scheme.fixed_scales == std::vector{1.0}; }

void add_for_inputs(const Suspect& suspect, RowRange inputs, const Scheme& scheme,
                    Changes& changes) {
  const auto suppose = [=](Trial& trial, const Guess& /*guess*/, const Clue& clue) {
    for (size_t input = inputs.begin; input < inputs.end; ++input)
      faults::quantise_input(scheme, input, trial, clue);
  };
  const reference::Node& first = suspect.input(inputs.begin);
  const std::string subject =
      inputs.size() == 1 ? name_of(first) + " is" : "the keys and values are";
  changes.push_back(
      {&fault_named("quantised"), fmt::format("{} rounded to {}", subject, scheme.text("token")),
       suppose,
       fmt::format("{} {} {}", inputs.size(), first.site.name.text(), scheme.text("token"))});
  changes.back().is_a_plain_cast = has_unit_scale(scheme);
}

// How far each value moves when it is rounded, and how far any value could.
struct Moves {
  Matrix rounded;
  Matrix whole_steps;
};

Moves moves_of(const Scheme& scheme, const Timeline& timeline, const Matrix& values) {
  Moves moves{values, Matrix(values.rows, values.cols)};
  faults::round_steps(scheme, timeline, moves.rounded);
  Matrix same = values;
  moves.whole_steps = faults::round_steps(scheme.as_noise(), timeline, same);
  return moves;
}

// Noise decides on which level a value lands, so all that can be told is that each is on one.
void add_for_result(const Suspect& suspect, const Scheme& scheme, Changes& changes) {
  const Clue& clue = suspect.clue;
  const auto recorded = [scheme, read = clue.read, site = clue.node.site,
                         &timeline = clue.timeline](RowRange rows) {
    return moves_of(scheme, timeline,
                    read(site, scheme.joins_rows() ? timeline.steps_of(rows) : rows));
  };
  const double roundoff = storage_roundoff(clue.numerics);
  Change change{&fault_named("quantised"),
                fmt::format("the result is rounded to {}", scheme.text("token")),
                [recorded](Trial& trial, auto&&...) {
                  trial.more_noise = [recorded, &trial](const Matrix& result) {
                    const size_t first = trial.outputs ? trial.outputs->begin : 0;
                    Matrix noise = recorded(result.rows)
                                       .whole_steps.slice(result.rows)
                                       .columns({first, first + result.cols});
                    for (double& value : noise.values)
                      value /= 3;  // the RMS of a move of up to half a step
                    return noise;
                  };
                },
                "result " + scheme.text("token"),
                {NAN, 0, true}};
  change.is_a_plain_cast = has_unit_scale(scheme);
  change.admits = [recorded, roundoff](const Matrix& actual, const Matrix& noise) {
    const Moves moves = recorded(actual.rows);
    size_t telling = 0;  // values that would seldom be this near a level by chance
    for (size_t row = actual.rows.begin; row < actual.rows.end; ++row) {
      for (size_t i = 0; i < actual.cols; ++i) {
        const double slack = 4 * roundoff * std::abs(actual[row][i]);
        if (noise[row][i] == not_judged) continue;
        if (!(std::abs(moves.rounded[row][i] - actual[row][i]) <= slack)) return false;
        telling += actual[row][i] != 0 && 3 * slack < moves.whole_steps[row][i] ? 1 : 0;
      }
    }
    constexpr size_t enough = 24;
    return telling >= enough;
  };
  changes.push_back(std::move(change));
}

}  // namespace

void in_rounding(const Suspect& suspect, Changes& changes) {
  const reference::Node& node = suspect.node();
  // A scale for the whole tensor takes the rows of a whole step, however few are looked at.
  constexpr double per_value = 300;
  size_t cols = suspect.is_the_failing_site() ? suspect.cols() : 0;
  for (size_t input = 0; input < node.inputs.size(); ++input)
    cols += suspect.input(input).type.row().cols();
  if (!suspect.charge(
          per_value *
          static_cast<double>(cols * suspect.clue.timeline.step_of(suspect.glanced_row).size())))
    return;
  const auto is_real = [](const reference::Node& one) {
    return one.type.dtype != reference::Dtype::Integer &&
           one.type.has(reference::AxisMark::Token) && !one.type.has(reference::AxisMark::Key);
  };
  if (suspect.is_the_failing_site() && is_real(node)) {
    for (const Scheme& scheme : schemes_for(node, suspect.clue.graph))
      add_for_result(suspect, scheme, changes);
  }
  for (size_t input = 0; input < node.inputs.size(); ++input) {
    if (!is_real(suspect.input(input))) continue;
    for (const Scheme& scheme : schemes_for(suspect.input(input), suspect.clue.graph)) {
      add_for_inputs(suspect, {input, input + 1}, scheme, changes);
      if (input == 1 && has_keys_and_values(node)) add_for_inputs(suspect, {1, 3}, scheme, changes);
    }
  }
}

}  // namespace lockstep::changes
