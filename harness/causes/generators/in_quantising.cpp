// An engine that quantises weights, inputs or results, though nobody has said so.

#include <fmt/format.h>
#include "harness/causes/generators/generators.hpp"
#include "harness/causes/generators/key_rule.hpp"
#include "harness/products/library.hpp"
#include "harness/trace/row_set.hpp"
#include "reference/codecs/scheme_rounding.hpp"

namespace lockstep::generators {
namespace {

using reference::Scheme;

// Rounds each step's rows by themselves, and returns the ties.
Matrix round_steps(const Scheme& scheme, const Timeline& timeline, Matrix& values) {
  const RowRange rows = values.rows;
  Matrix ties(rows, values.cols);
  for (size_t row = rows.begin; row < rows.end; row = timeline.step_of(row).end)
    reference::round_by(scheme, {row, std::min(timeline.step_of(row).end, rows.end)}, values, ties);
  return ties;
}

Alteration quantising_input(const Suspect& suspect, const Scheme& scheme, size_t input) {
  // An input that no trace holds was rounded when it was stored, which may decide its level.
  const Precision stored = suspect.inputs_are_recorded
                               ? Precision::F32
                               : numerics_at(suspect.input(input), suspect.numerics).precision;
  return [=](Trial& trial) {
    const Matrix& given = *trial.inputs[input];
    const RowRange own = reference::reads_other_rows(trial.op, input) ? given.rows : trial.rows;
    const RowRange rows = scheme.joins_rows() ? trial.timeline.steps_of(own) : own;
    Matrix values = RowSet(given.rows).contains(rows) ? given.slice(rows)
                                                      : trial.read(trial.node.inputs[input], rows);
    if (stored == Precision::Bf16 || stored == Precision::F16) {
      for (double& value : values.values) value = round_to(stored, static_cast<float>(value));
    }
    trial.ties[input] = trial.keep(round_steps(scheme, trial.timeline, values));
    trial.replace(input, std::move(values));
  };
}

// What --weights and --activations could declare of a product.
struct Declaration {
  std::optional<Scheme> weights;
  std::optional<Scheme> inputs;

  Alteration change(const Suspect& suspect) const {
    const bool has_input = inputs && !suspect.node.inputs.empty();
    return [own = weights, round = has_input ? quantising_input(suspect, *inputs, 0)
                                             : Alteration()](Trial& trial) {
      trial.weight_scheme = own;
      if (round) round(trial);
    };
  }

  void add_to(Suspect& suspect) const {
    if (reference::output_weights(suspect.node.op) == nullptr && !is_the_embedding(suspect)) return;
    const std::string options = (weights ? " --weights " + weights->text("channel") : "") +
                                (inputs ? " --activations " + inputs->text("token") : "");
    Hypothesis& added = suspect.add("quantised", "", change(suspect)).with_key(options);
    added.advice = fmt::format("If it is meant to, give{}.", options);
    added.add_again = std::bind_front(&Declaration::add_to, *this);
  }

  static bool is_the_embedding(const Suspect& suspect) {
    return reference::large_weights(suspect.node.op) != nullptr && suspect.node.inputs.empty();
  }
};

// On a few of the failing rows and outputs.
double squared_error_under(const Declaration& declaration, const Suspect& suspect) {
  constexpr size_t few_rows = 8;
  constexpr size_t few_outputs = 32;
  const RowRange rows{suspect.rows.begin,
                      std::min(suspect.rows.end, suspect.rows.begin + few_rows)};
  Trial trial(suspect.node, suspect.timeline, rows, suspect.numerics, {1, &openblas_products});
  trial.read = suspect.read;
  for (const size_t input : suspect.node.inputs)
    trial.inputs.push_back(trial.keep(suspect.read(input, rows)));
  trial.ties.resize(trial.inputs.size());
  trial.outputs = {0, std::min(few_outputs, suspect.actual.cols)};
  declaration.change(suspect)(trial);
  const Matrix values = trial.evaluate();
  double sum = 0;
  for (size_t row = rows.begin; row < rows.end; ++row) {
    for (size_t i = 0; i < values.cols; ++i)
      sum += std::pow(values[row][i] - suspect.actual[row][i], 2);
  }
  return sum;
}

// The two roundings' errors add up, so each scheme is sought while the other is held.
Declaration likeliest_declaration(const Suspect& suspect, const reference::CodedWeight& weight) {
  Declaration best;
  double least = squared_error_under(best, suspect);
  const auto try_each = [&](std::optional<Scheme> Declaration::*part,
                            std::initializer_list<std::string_view> texts) {
    std::vector<std::optional<Scheme>> schemes(1);
    for (const std::string_view text : texts)
      std::ranges::copy(reference::parse_scheme(text).conventions(suspect.numerics.narrow_type()),
                        std::back_inserter(schemes));
    for (const std::optional<Scheme>& scheme : schemes) {
      Declaration other = best;
      other.*part = scheme;
      if (const double error = squared_error_under(other, suspect); error < least)
        std::tie(least, best) = std::pair(error, other);
    }
  };
  const auto try_inputs = [&] {
    if (suspect.node.inputs.empty()) return;
    try_each(&Declaration::inputs, {"int8:token", "int8:tensor", "uint8:token", "uint8:tensor",
                                    "int8:32", "int8:64", "fp8:token", "fp8:tensor", "fp8:128"});
  };
  try_inputs();
  const auto stored = weight.stored_type();
  if (weight.makeup.scaled || (stored && info(*stored).block_values > 1)) return best;
  try_each(&Declaration::weights,
           {"int8:channel", "int8:tensor", "uint8:tensor", "int8:32", "int8:64", "fp8:channel",
            "fp8:tensor", "int4:32", "uint4:32", "uint4:128"});
  if (best.weights) try_inputs();
  return best;
}

// For any other value, with those that give each head a scale.
std::vector<Scheme> schemes_for(const reference::Node& node, const reference::Graph& graph) {
  const size_t width = head_width(node, graph);
  std::vector<Scheme> schemes;
  for (const std::string_view text :
       {"int8:token", "int8:tensor", "int8:32", "fp8:tensor:scale=1", "fp8_e5m2:tensor:scale=1",
        "fp8:token", "fp8:tensor", "int4:token", "int4:tensor", "int4:32"}) {
    schemes.push_back(reference::parse_scheme(text));
    if (width == node.type.row().cols() || !text.ends_with(":token")) continue;
    schemes.push_back(schemes.back());
    schemes.back().block_cols = width;
  }
  return schemes;
}

Hypothesis& add_quantised(Suspect& suspect, const std::string& subject, const Scheme& scheme,
                          Alteration change) {
  Hypothesis& added =
      suspect.add("quantised", fmt::format("{} rounded to {}", subject, scheme.text("token")),
                  std::move(change));
  // With a scale of 1 it is a plain cast.
  if (scheme.fixed_scales == std::vector{1.0}) added.gives_way_to = &fault_named("precision-lower");
  return added;
}

// Noise decides on which level a value lands, so all that can be told is that each is on one.
void add_for_result(Suspect& suspect, const Scheme& scheme) {
  // The recorded values when they are rounded, and how far any value could move by that.
  const auto rounded = [scheme, read = suspect.read, node = suspect.index,
                        &timeline = suspect.timeline](RowRange rows) {
    Matrix values = read(node, scheme.joins_rows() ? timeline.steps_of(rows) : rows);
    Matrix same = values;
    round_steps(scheme, timeline, values);
    return std::pair(values, round_steps(scheme.as_noise(), timeline, same));
  };
  Hypothesis& added = add_quantised(suspect, "the result is", scheme, [rounded](Trial& trial) {
    trial.more_noise = [rounded, &trial](const Matrix& result) {
      const size_t first = trial.outputs ? trial.outputs->begin : 0;
      Matrix noise =
          rounded(result.rows).second.slice(result.rows).columns({first, first + result.cols});
      for (double& value : noise.values) value /= 3;  // the RMS of a move of up to half a step
      return noise;
    };
  });
  added.only_adds_noise = true;
  added.admits = [rounded, roundoff = storage_roundoff(suspect.numerics)](const Matrix& actual,
                                                                          const Matrix& noise) {
    const auto [levels, whole_steps] = rounded(actual.rows);
    size_t telling = 0;  // values that would seldom be this near a level by chance
    for (size_t row = actual.rows.begin; row < actual.rows.end; ++row) {
      for (size_t i = 0; i < actual.cols; ++i) {
        const double slack = 4 * roundoff * std::abs(actual[row][i]);
        if (noise[row][i] == not_judged) continue;
        if (!(std::abs(levels[row][i] - actual[row][i]) <= slack)) return false;
        telling += actual[row][i] != 0 && 3 * slack < whole_steps[row][i] ? 1 : 0;
      }
    }
    constexpr size_t enough = 24;
    return telling >= enough;
  };
}

void add_for_input(Suspect& suspect, size_t input, const Scheme& scheme) {
  const reference::Node& source = suspect.input(input);
  const Alteration round = quantising_input(suspect, scheme, input);
  add_quantised(suspect, name_of(source) + " is", scheme, round)
      .with_key(fmt::format("{} {}", source.site.name.text(), scheme.text("token")));
  if (input != 1 || !is_causal_attention(suspect.node)) return;
  add_quantised(suspect, "the keys and values are", scheme,
                [round, values = quantising_input(suspect, scheme, 2)](Trial& trial) {
                  round(trial);
                  values(trial);
                });
}

}  // namespace

void in_schemes(Suspect& suspect) {
  // About a hundred schemes each round a step's inputs and some dozens of the weights' rows.
  constexpr double per_value = 100 * 12;
  const reference::CodedWeight* weight = reference::large_weights(suspect.node.op);
  if ((reference::output_weights(suspect.node.op) == nullptr &&
       !Declaration::is_the_embedding(suspect)) ||
      !suspect.is_the_failing_site() || !suspect.inputs_are_recorded ||
      suspect.numerics.has_schemes())
    return;
  const size_t rows = 64 + suspect.timeline.step_of(suspect.worst_row).size();
  if (!suspect.charge(per_value * static_cast<double>(rows * weight->cols))) return;
  const Declaration found = likeliest_declaration(suspect, *weight);
  if (found.weights || found.inputs) found.add_to(suspect);
}

void in_quantising(Suspect& suspect) {
  const reference::Node& node = suspect.node;
  // A scale for the whole tensor takes the rows of a whole step, however few are looked at.
  constexpr double per_value = 300;
  size_t cols = suspect.is_the_failing_site() ? suspect.cols() : 0;
  for (size_t input = 0; input < node.inputs.size(); ++input)
    cols += suspect.input(input).type.row().cols();
  if (!suspect.charge(per_value * static_cast<double>(
                                      cols * suspect.timeline.step_of(suspect.worst_row).size())))
    return;
  const auto is_real = [&](const reference::Node& one) {
    return one.type.dtype != reference::Dtype::Integer && one.stream == node.stream &&
           !one.type.has(reference::AxisMark::Key);
  };
  if (suspect.is_the_failing_site() && is_real(node)) {
    for (const Scheme& scheme : schemes_for(node, suspect.graph)) add_for_result(suspect, scheme);
  }
  for (size_t input = 0; input < node.inputs.size(); ++input) {
    if (!is_real(suspect.input(input))) continue;
    for (const Scheme& scheme : schemes_for(suspect.input(input), suspect.graph))
      add_for_input(suspect, input, scheme);
  }
}

}  // namespace lockstep::generators
