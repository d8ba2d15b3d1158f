#include "harness/replies/residuals.hpp"

#include <numeric>

#include "harness/numerics/ensemble.hpp"

namespace lockstep::replies {
namespace {

// A few noisy runs say little about one logprob, so this many other tokens help to measure it.
constexpr size_t likely_tokens = 20;

double squared(double x) { return x * x; }

std::vector<double> centred(std::vector<double> values) {
  const double mean =
      std::reduce(values.begin(), values.end()) / static_cast<double>(values.size());
  for (double& value : values) value -= values.size() > 1 ? mean : 0;
  return values;
}

std::vector<double> logprobs_at(std::span<const Logprob> tokens, const Distribution& row) {
  std::vector<double> values(tokens.size());
  std::ranges::transform(tokens, values.begin(), [&](const Logprob& one) { return row[one.id]; });
  return values;
}

// The likeliest first.
std::vector<Logprob> likeliest_unlisted(const Distribution& row, std::span<const Logprob> listed) {
  std::vector<Logprob> best;
  double least = -HUGE_VAL;
  for (Token id = 0; id < std::ssize(row.logits); ++id) {
    if (!(row.logits[static_cast<size_t>(id)] > least) ||
        std::ranges::count(listed, id, &Logprob::id) > 0)
      continue;
    best.insert(std::ranges::upper_bound(best, row[id], std::greater(), &Logprob::value),
                {id, row[id]});
    if (best.size() <= likely_tokens) continue;
    best.pop_back();
    least = row.logits[static_cast<size_t>(best.back().id)];
  }
  return best;
}

// Logprobs may have been rounded after the model: to 16 bits by a server, or to a few decimals in a
// file. That shows in their values.
struct Format {
  explicit Format(const Reply& reply) {
    const auto all_are = [&](const auto& holds) {
      return std::ranges::all_of(reply.output, [&](const OutputToken& token) {
        return holds(token.chosen.value) && std::ranges::all_of(token.top, holds, &Logprob::value);
      });
    };
    for (const Precision type : {Precision::F16, Precision::Bf16}) {
      if (all_are([&](double value) { return round_to(type, static_cast<float>(value)) == value; }))
        roundoff = info(type).roundoff;
    }
    for (const double step : {1e-6, 1e-5, 1e-4, 1e-3, 1e-2}) {
      if (all_are([&](double value) { return std::abs(std::remainder(value, step)) < 1e-12; }))
        decimal_step = step;
    }
  }

  double variance(const Observation& seen, double normaliser, size_t vocab) const {
    double squares = 0;
    for (const Logprob& one : seen.listed)
      squares +=
          squared(std::min(std::abs(one.value), 64.0)) / static_cast<double>(seen.listed.size());
    const double of_values = squared(roundoff) * squares / 4 + squared(decimal_step) / 12;
    if (seen.listed.size() > 1) return of_values;
    // A lone logprob keeps its normaliser, whose running sum in f32 may drop the smallest terms.
    return of_values + squared(roundoff * normaliser) / 4 +
           squared(0x1p-27 * static_cast<double>(vocab)) + squared(0x1p-22);
  }

  double roundoff = info(Precision::F32).roundoff;
  double decimal_step = 0;
};

// Of the engine's distribution from the reference's, with the unlisted tokens as one. From the
// chosen token alone it is an estimate, whose mean is right if the engine sampled that token.
double divergence(std::span<const double> engines, std::span<const double> expected) {
  if (engines.size() == 1) return std::expm1(expected[0] - engines[0]) - (expected[0] - engines[0]);
  double sum = 0;
  double rest = 1;
  double expected_rest = 1;
  for (size_t i = 0; i < engines.size(); ++i) {
    const double q = std::exp(engines[i]);
    const double p = std::exp(expected[i]);
    sum += q * (engines[i] - expected[i]) - q + p;
    rest -= q;
    expected_rest -= p;
  }
  const bool has_rest = rest > 0 && expected_rest > 0;
  return sum + (has_rest ? rest * std::log(rest / expected_rest) - rest + expected_rest : 0);
}

// The tokens of one row whose logprobs are followed: the listed ones, and then likely others.
struct Followed {
  std::vector<Logprob> tokens;  // with the reference's values
  double normaliser = 0;
  std::vector<std::vector<double>> ensemble = {};  // by run

  // The mean of two estimates: the spread of what is observed, and that which follows if every
  // logit had an error of its own, as large as the others'.
  double variance(size_t listed) const {
    double factor = 1 - 1 / static_cast<double>(listed);
    if (listed == 1) {
      factor = squared(std::expm1(tokens[0].value));
      for (const Logprob& other : std::span(tokens).subspan(1)) factor += std::exp(2 * other.value);
    }
    double sum = 0;
    for (size_t run = 1; run < ensemble.size(); ++run) {
      std::vector<double> moved = ensemble[run];
      std::ranges::transform(moved, ensemble[0], moved.begin(), std::minus());
      sum += factor * mean_square(centred(moved));
      moved.resize(listed);
      sum += mean_square(centred(moved));
    }
    return sum / 2 / static_cast<double>(ensemble.size() - 1);
  }
};

ComparedRow compare_row(const Observation& seen, const Followed& followed,
                        double variance_of_format) {
  const size_t listed = seen.listed.size();
  ComparedRow row;
  std::vector<double> actual;
  for (size_t i = 0; i < listed; ++i) {
    row.expected.push_back(followed.tokens[i].value);
    actual.push_back(seen.listed[i].value);
  }
  row.noise = std::sqrt(followed.variance(listed) + variance_of_format);
  row.kl = divergence(actual, row.expected);
  for (const std::vector<double>& run : std::span(followed.ensemble).subspan(1)) {
    row.kl_of_noise += divergence(std::span(run).first(listed), followed.ensemble[0]) /
                       static_cast<double>(usual_noisy_runs);
  }
  if (!seen.lowest_of_top) return row;
  const auto engines_top = static_cast<size_t>(std::ranges::max_element(actual) - actual.begin());
  row.has_same_top =
      row.expected[engines_top] >= std::ranges::max(followed.tokens, {}, &Logprob::value).value;
  if (followed.tokens.size() == listed) return row;
  const double shift = (std::reduce(actual.begin(), actual.end()) -
                        std::reduce(row.expected.begin(), row.expected.end())) /
                       static_cast<double>(listed);
  row.unlisted = followed.tokens[listed];
  row.omission = (row.unlisted.value + shift - *seen.lowest_of_top) / row.noise;
  return row;
}

}  // namespace

double mean_square(std::span<const double> errors) {
  const double sum = reference::dot(errors, errors);
  return std::isnan(sum) ? HUGE_VAL : sum / static_cast<double>(errors.size());
}

Residuals::Residuals(Standard held_to, std::vector<Reply> replies, const Hypothesis& supposed,
                     std::span<const Hypothesis> others)
    : standard(std::move(held_to)), batch(std::move(replies)) {
  const std::vector<Observation>& all = batch.observations;
  Hypotheses runs{supposed};
  runs.insert(runs.end(), others.begin(), others.end());
  std::vector<Followed> followed(all.size());
  under_others.assign(others.size(), Errors(all.size()));
  run_exactly(standard, batch, runs, [&](size_t run, size_t place, const Distribution& row) {
    if (run > 0) {
      under_others[run - 1][place] = logprobs_at(all[place].listed, row);
      return;
    }
    Followed& own = followed[place] = {all[place].listed, row.normaliser};
    for (Logprob& token : own.tokens) token.value = row[token.id];
    std::ranges::copy(likeliest_unlisted(row, all[place].listed), std::back_inserter(own.tokens));
  });
  run_with_noise(standard, batch, supposed, [&](size_t, size_t place, const Distribution& row) {
    followed[place].ensemble.push_back(logprobs_at(followed[place].tokens, row));
  });

  const std::vector<Format> formats(batch.replies.begin(), batch.replies.end());
  const size_t vocab = standard.graph.back().type.row().cols();
  for (size_t place = 0; place < all.size(); ++place) {
    const Observation& seen = all[place];
    rows.push_back(
        compare_row(seen, followed[place],
                    formats[seen.reply].variance(seen, followed[place].normaliser, vocab)));
    errors.push_back(errors_of(place, rows.back().expected));
    for (Errors& other : under_others) other[place] = errors_of(place, std::move(other[place]));
  }
}

std::vector<Errors> Residuals::under(std::span<const Hypothesis> hypotheses) const {
  std::vector<Errors> all(hypotheses.size(), Errors(rows.size()));
  run_exactly(standard, batch, hypotheses, [&](size_t run, size_t place, const Distribution& row) {
    all[run][place] = errors_of(place, logprobs_at(batch.observations[place].listed, row));
  });
  return all;
}

std::vector<double> Residuals::errors_of(size_t observation, std::vector<double> predicted) const {
  const std::vector<Logprob>& listed = batch.observations[observation].listed;
  for (size_t i = 0; i < listed.size(); ++i)
    predicted[i] = (listed[i].value - predicted[i]) / rows[observation].noise;
  return centred(std::move(predicted));
}

}  // namespace lockstep::replies
