// A kernel that keeps less precision than its formula: in a product's factors, in its sums, or in
// the values between its steps.

#include <fmt/format.h>

#include "harness/causes/generators/generators.hpp"
#include "harness/causes/generators/program_edit.hpp"
#include "harness/causes/narrow_types.hpp"
#include "harness/products/library.hpp"
#include "reference/codecs/small_floats.hpp"

namespace lockstep::generators {
namespace {

using reference::Dependence;
using reference::Dtype;
using reference::Lanes;
using reference::Primitive;
using reference::ProgramStep;

constexpr reference::SmallFloat tensor_float{8, 10, 0x1p-126, 0x1.FFCp127};

template <const reference::SmallFloat& Type>
constexpr Primitive rounding_to{"a rounding", "nn", Dependence::Jumping,
                                [](double x, double, double) { return Type.nearest(x); }};

// As tensor cores do with f32 values that nothing has rounded.
constexpr Primitive cutting_to_tf32{"a rounding", "nn", Dependence::Jumping,
                                    [](double x, double, double) {
                                      const double spacing = tensor_float.spacing_at(x);
                                      return std::trunc(x / spacing) * spacing;
                                    }};

template <const reference::SmallFloat& Type>
constexpr Primitive sum_in{"a narrow sum", "1n", Dependence::Sum, nullptr, [](Lanes lanes) {
                             double sum = 0;
                             for (size_t i = 0; i < lanes[1].size; ++i)
                               sum = Type.nearest(sum + Type.nearest(lanes[1][i]));
                             lanes[0][0] = sum;
                           }};

struct Narrower {
  std::string_view name;
  Precision precision;
  Dtype dtype;
  const Primitive& sum;
};

constexpr auto narrower_types = std::to_array<Narrower>(
    {{"f16", Precision::F16, Dtype::F16, sum_in<reference::half_float>},
     {"bf16", Precision::Bf16, Dtype::Bf16, sum_in<reference::brain_float>}});

const NarrowType& narrow_type_named(std::string_view name) {
  return *std::ranges::find(narrow_types, name, &NarrowType::name);
}

Hypothesis in_type(const Suspect& suspect, std::string_view type, std::string what,
                   Alteration change) {
  Hypothesis made = suspect.make("precision-lower", std::move(what), std::move(change));
  made.advice =
      "If that is meant, say so with `precision`, or for sums with split_k in `numerics`.";
  return made.with_value(static_cast<double>(&narrow_type_named(type) - narrow_types.data()));
}

void round_factors(const Primitive& rounding, ProgramEdit& copy) {
  for (ProgramStep& step : std::exchange(copy.steps, {})) {
    for (size_t factor = 1; step.primitive->dependence == Dependence::Dot && factor <= 2;
         ++factor) {
      const size_t source = std::exchange(step.views[factor].buffer, copy.buffers.size());
      const size_t size = copy.buffers[source].size;
      copy.buffers.push_back({size, Dtype::F32});
      copy.steps.push_back(
          {&rounding, {}, {{step.views[factor].buffer, 0, size, {1}}, {source, 0, size, {1}}}});
    }
    copy.steps.push_back(std::move(step));
  }
}

// The RMS of the errors in units of the noise under a change, if they look like that noise: they
// are everywhere, have no common sign, and do not follow the values.
std::optional<double> size_as_noise(const Suspect& suspect, const Alteration& change) {
  Trial trial(suspect.node, suspect.timeline, suspect.actual.rows, suspect.numerics,
              {.products = &quick_openblas_products});
  for (const size_t input : suspect.node.inputs)
    trial.inputs.push_back(trial.keep(suspect.read(input, trial.rows)));
  change(trial);
  const Matrix noise = predict_noise(trial.op, trial.call(), suspect.exact, trial.numerics);
  std::vector<double> sizes;
  double sum = 0;
  std::vector<double> along_values(noise.cols);
  for (size_t i = 0; i < noise.values.size(); ++i) {
    const double exact = suspect.exact.values[i];
    const double error = (suspect.actual.values[i] - exact) / noise.values[i];
    if (exact == 0 || !std::isfinite(exact)) continue;
    if (!std::isfinite(error)) return std::nullopt;
    sizes.push_back(std::abs(error));
    sum += error;
    along_values[i % noise.cols] += exact > 0 ? error : -error;
  }
  constexpr size_t fewest_values = 16;
  if (sizes.size() < fewest_values) return std::nullopt;
  const auto count = static_cast<double>(sizes.size());
  const double rms = std::sqrt(reference::dot(sizes, sizes) / count);
  std::ranges::sort(sizes);
  // Of normal errors, the lowest quarter reaches 0.32 of the RMS.
  const bool is_everywhere = sizes[sizes.size() / 4] > 0.1 * rms;
  // With enough rows, a wrong scale for each column shows too.
  constexpr size_t many_rows = 12;
  double along = 0;
  for (const double one : along_values)
    along += noise.rows.size() < many_rows ? one : std::abs(one);
  const bool leans = std::max(std::abs(sum), std::abs(along)) > 0.5 * rms * count;
  return is_everywhere && !leans ? std::optional(rms) : std::nullopt;
}

// Both return whether they have added a hypothesis. Rounding leaves an RMS of about this.
constexpr double usual_rms = 0.4;

bool add_narrow_values(Suspect& suspect, const reference::BoundProgram& bound,
                       const Narrower& type) {
  const Alteration change = edited(bound, [&type](ProgramEdit& copy, double) {
    for (reference::Buffer& buffer : copy.buffers) {
      if (buffer.dtype == Dtype::F32 || buffer.dtype == Dtype::F64 ||
          buffer.dtype == Dtype::OfEngine)
        buffer.dtype = buffer.weight ? Dtype::F32 : type.dtype;
    }
  });
  const std::optional<double> rms = size_as_noise(suspect, change);
  if (!rms || *rms < usual_rms / 4 || *rms > 2 * usual_rms) return false;
  suspect
      .add(in_type(suspect, type.name,
                   "the errors are as large as if values were stored in it between the steps",
                   change))
      .only_adds_noise = true;
  return true;
}

bool add_narrow_sums(Suspect& suspect, size_t terms, const Narrower& type) {
  const auto in_parts = [&type](size_t parts) {
    return [&type, parts](Trial& trial) {
      trial.numerics.precision = type.precision;
      trial.numerics.split_k = parts;
    };
  };
  const std::optional<double> rms = size_as_noise(suspect, in_parts(terms));
  if (!rms || *rms > 2 * usual_rms) return false;
  const auto parts =
      static_cast<size_t>(static_cast<double>(terms) * std::pow(*rms / usual_rms, 2));
  if (parts < 2) return false;
  suspect
      .add(in_type(suspect, type.name,
                   "the errors are as large as if sums were kept in it, and not in f32",
                   in_parts(parts)))
      .only_adds_noise = true;
  return true;
}

}  // namespace

void in_formula_types(Suspect& suspect) {
  const reference::Formula* formula = reference::formula_of(suspect.node.op);
  if (formula == nullptr || !suspect.is_the_failing_site() ||
      suspect.node.type.dtype == Dtype::Integer)
    return;
  const reference::BoundProgram& bound = formula->bound;
  size_t terms = 0;
  std::set<Dependence> kinds;
  for (const ProgramStep& step : bound.program->steps) {
    const Dependence kind = step.primitive->dependence;
    kinds.insert(kind);
    if (kind == Dependence::Dot || kind == Dependence::Sum || kind == Dependence::RunningSum)
      terms = std::max(terms, step.views[1].length);
  }
  const auto add_factors = [&](std::string_view type, const char* how, const Primitive& rounding) {
    if (!kinds.contains(Dependence::Dot)) return;
    suspect.add(
        in_type(suspect, type, fmt::format("the factors of products are {}", how),
                edited(bound, [&](ProgramEdit& copy, double) { round_factors(rounding, copy); })));
  };
  add_factors("tf32", "rounded", rounding_to<tensor_float>);
  add_factors("tf32", "cut off", cutting_to_tf32);
  add_factors("bf16", "rounded", rounding_to<reference::brain_float>);

  // A kernel of 16-bit tensors has no use for the other 16-bit type.
  std::vector<const Narrower*> types;
  for (const Narrower& type : narrower_types) {
    if (suspect.numerics.narrow_type() == nullptr || suspect.numerics.precision == type.precision)
      types.push_back(&type);
  }
  for (const Narrower* type : types) {
    if (!kinds.contains(Dependence::Sum)) break;
    suspect.add(in_type(suspect, type->name, "sums are kept in it, term by term",
                        edited(bound, [type](ProgramEdit& copy, double) {
                          for (ProgramStep& step : copy.steps) {
                            if (step.primitive->dependence == Dependence::Sum)
                              step.primitive = &type->sum;
                          }
                        })));
  }
  // Any small fault is as large as some type's noise, so the values must be of that type too. Noise
  // tells only its size, so just the first story that fits is offered.
  std::erase_if(types, [&](const Narrower* type) {
    return narrow_type_named(type->name).round(suspect.actual).values != suspect.actual.values;
  });
  for (const Narrower* type : types) {
    if (add_narrow_values(suspect, bound, *type)) return;
  }
  for (const Narrower* type : types) {
    if (terms > 1 && add_narrow_sums(suspect, terms, *type)) return;
  }
}

}  // namespace lockstep::generators
