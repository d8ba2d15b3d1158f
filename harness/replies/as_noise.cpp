// Errors that have no direction, but only a size: that of a coarser precision or of other weights.

#include <fmt/format.h>

#include <numeric>

#include "base/named.hpp"
#include "harness/replies/explain.hpp"

namespace lockstep::replies {
namespace {

struct Coarser {
  std::string_view type;  // among the choices of precision-lower
  std::string_view what;
  std::string_view option;
  // Returns false if the numerics are no finer than that already.
  bool (*apply)(Numerics& numerics);
};

template <Precision Type>
bool compute_in(Numerics& numerics) {
  const bool is_coarser = info(Type).roundoff > info(numerics.precision).roundoff;
  numerics.precision = Type;
  return is_coarser && !numerics.ggml_kernels;
}

template <WeightType Type>
bool cache_in(Numerics& numerics) {
  return info(std::exchange(numerics.cache.type, Type)).bits > info(Type).bits;
}

// The finest first.
constexpr auto coarser_numerics = std::to_array<Coarser>({
    {"f16", "computing in f16", "--precision f16", compute_in<Precision::F16>},
    {"q8_0", "a cache in q8_0", "--kv q8_0",
     [](Numerics& numerics) {
       return numerics.ggml_kernels && cache_in<WeightType::Q8_0>(numerics);
     }},
    {"f16", "llama.cpp's GPU kernels, which sum in f16", "--profile llama.cpp-gpu",
     [](Numerics& numerics) {
       return numerics.ggml_kernels && !std::exchange(numerics.ggml_gpu_kernels, true);
     }},
    {"bf16", "computing in bf16", "--precision bf16", compute_in<Precision::Bf16>},
    {"fp8", "a cache in FP8", "--kv fp8",
     [](Numerics& numerics) {
       return !numerics.ggml_kernels && cache_in<WeightType::FP8>(numerics);
     }},
    {"q4_0", "a cache in q4_0", "--kv q4_0",
     [](Numerics& numerics) {
       return numerics.ggml_kernels && cache_in<WeightType::Q4_0>(numerics);
     }},
});

// Noise reaches every row alike, while most faults matter far more in some. This takes the variance
// of the logarithm of a row's errors, less what chance gives to so few values.
bool is_even(const Errors& errors) {
  constexpr double most_variance = 0.09;
  const auto rows = static_cast<double>(errors.size());
  double mean = 0;
  double squares = 0;
  double by_chance = 0;
  for (const std::vector<double>& row : errors) {
    const double size = std::log(mean_square(row) + 1e-3) / 2;
    mean += size / rows;
    squares += size * size / rows;
    const auto freedom = static_cast<double>(std::max<size_t>(row.size(), 2) - 1);
    by_chance += (1 + 1.5 / freedom) / (2 * freedom) / rows;
  }
  return squares - mean * mean < most_variance + by_chance * (1 + 5 / std::sqrt(rows));
}

// The correlation between a token's errors in different rows. Rounding starts afresh in each row,
// while other weights favour the same tokens again and again.
double repeatability(const Residuals& residuals) {
  struct Sums {
    double errors = 0;
    double squares = 0;
    double count = 0;
  };
  std::map<Token, Sums> by_token;
  for (size_t place = 0; place < residuals.errors.size(); ++place) {
    const std::vector<double>& row = residuals.errors[place];
    const double size = row.size() > 1 ? std::sqrt(mean_square(row) + 1e-9) : 1;
    for (size_t i = 0; i < row.size(); ++i) {
      Sums& sums = by_token[residuals.batch.observations[place].listed[i].id];
      sums = {sums.errors + row[i] / size, sums.squares + row[i] * row[i] / size / size,
              sums.count + 1};
    }
  }
  double shared = 0;
  double all = 1e-9;
  for (const auto& [token, sums] : by_token) {
    if (sums.count < 2) continue;
    shared += (sums.errors * sums.errors - sums.squares) / (sums.count - 1);
    all += sums.squares;
  }
  return shared / all;
}

// Each bit halves the error.
double bits_that_explain(const Failure& failure, const Residuals& residuals) {
  constexpr int tried_bits = 6;
  const Hypothesis quantised = failure.suppositions.quantised_weights(tried_bits);
  const Errors under = residuals.under({&quantised, 1}).front();
  double sum = 0;
  for (size_t place = 0; place < under.size(); ++place) {
    std::vector<double> change = under[place];
    std::ranges::transform(change, residuals.errors[place], change.begin(), std::minus());
    sum +=
        std::log2((mean_square(change) + 1e-3) / (mean_square(residuals.errors[place]) + 1e-3)) / 2;
  }
  return tried_bits + sum / static_cast<double>(under.size());
}

std::optional<reports::Cause> as_coarser_precision(const Residuals& residuals) {
  const double size = Scorecard(residuals).whole().rms();
  for (const auto& [type, what, option, apply] : coarser_numerics) {
    Standard standard = residuals.standard;
    if (!apply(standard.numerics)) continue;
    const Residuals coarser(standard, residuals.batch.replies);
    const Scorecard card(coarser);
    if (card.ratio() > 1) continue;
    const Fault& fault = fault_named("precision-lower");
    const auto& types = fault.parameter.value().choices;
    reports::Cause cause = fault.as_cause(
        fmt::format(
            "no fault that was tried predicts the errors, which are {:.2g} times the noise; "
            "beside that of {} they are {:.2g}",
            size, what, card.whole().rms()),
        static_cast<double>(std::ranges::find(types, type) - types.begin()), {},
        {fmt::format("the errors look like those of {}", what)});
    cause.advice = fmt::format(
        "If that is meant, say {}. A small fault in one layer can look the same; `bisect --serve` "
        "tells them apart.",
        option);
    return cause;
  }
  return std::nullopt;
}

}  // namespace

void explain_as_noise(const Failure& failure, const Residuals& residuals,
                      reports::Finding& finding) {
  constexpr double repeatable = 0.27;
  constexpr double least_bits = 3;  // past which any gross fault gives the same
  if (failure.layer > 0) return;    // the layers before it round as they should
  const Fault& other_weights = fault_named("other-weights");
  std::string sign = failure.sign_of_other_weights;
  const bool is_repeatable = repeatability(residuals) > repeatable;
  const bool looks_like_noise = is_even(residuals.errors);
  if (sign.empty() && looks_like_noise && !is_repeatable)
    finding.cause = as_coarser_precision(residuals);
  if (finding.cause || (sign.empty() && !is_repeatable)) return;

  const double bits = std::max(1.0, std::round(bits_that_explain(failure, residuals)));
  if (sign.empty() && (!looks_like_noise || bits < least_bits)) {
    finding.candidates.emplace_back(other_weights.name);
    return;
  }
  if (sign.empty())
    sign = "the errors are spread evenly like noise, but favour the same tokens in every row";
  finding.cause = other_weights.as_cause(
      fmt::format("{}; weights of {} bits would give errors as large", sign, bits), bits);
}

}  // namespace lockstep::replies
