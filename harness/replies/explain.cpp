#include "harness/replies/explain.hpp"

#include <fmt/format.h>

#include "base/text.hpp"
#include "harness/replies/fits.hpp"

namespace lockstep::replies {
namespace {

using Fit = Fits::Fit;

// Of the errors, under a cause. To explain any part of a small fault would be enough to pass.
constexpr double most_left = 0.8;

// So many tokens with a list tell as much as four times as many without.
size_t tokens_worth(size_t with_a_list, const Reply& reply) {
  return reply.output.front().top.size() > 1 ? with_a_list : 4 * with_a_list;
}

// The replies to work on: the cheapest that are wrong. A small fault is in those that pass too, so
// then some of them are added. The first is for screening.
std::vector<Witness> chosen_from(std::span<const Witness> witnesses) {
  constexpr size_t cheap = 64;  // rows
  const double worst = std::ranges::max(witnesses, {}, &Witness::ratio).ratio;
  const bool is_small = worst < 3;
  const size_t enough = is_small ? 128 : 48;
  const auto is_wrong = [&](const Witness& one) { return one.ratio > 1 || worst <= 1; };
  std::vector<Witness> all(witnesses.begin(), witnesses.end());
  // Rows for each wrong token, among the first few.
  std::ranges::stable_sort(all, {}, [&](const Witness& one) {
    const size_t from = one.wrong_from.value_or(0);
    const size_t tokens = std::min(tokens_worth(32, one.reply), one.reply.output.size() - from);
    return std::pair(!is_wrong(one), static_cast<double>(one.reply.prompt.size() + from + cheap) /
                                         static_cast<double>(tokens));
  });
  std::vector<Witness> chosen;
  size_t tokens = 0;
  size_t rows = 0;
  for (Witness& one : all) {
    const size_t from = one.wrong_from.value_or(0);
    const size_t wanted = tokens_worth(enough, one.reply);
    const bool is_cheap = one.reply.prompt.size() + from <= cheap;
    const bool is_needed = is_wrong(one) && (tokens < wanted / 2 || (tokens < wanted && is_cheap));
    if (!is_needed && !(is_small && is_cheap && rows < wanted)) continue;
    one.reply = shortened(std::move(one.reply), from + wanted);
    tokens += is_wrong(one) ? one.reply.output.size() - from : 0;
    rows += one.reply.rows();
    chosen.push_back(std::move(one));
  }
  return chosen;
}

Pool pool_of(const Errors& errors, const std::vector<bool>& is_left_out) {
  Pool pool;
  for (size_t place = 0; place < errors.size(); ++place) {
    if (!is_left_out[place]) pool.add(errors[place]);
  }
  return pool;
}

// Of a long reply, each try is dear. Most hypotheses can be ruled out first on a short one.
void drop_what_spoils(const Residuals& cheap, Hypotheses& hypotheses) {
  Hypotheses unfitted;
  std::ranges::copy_if(hypotheses, std::back_inserter(unfitted),
                       std::not_fn(&Hypothesis::is_fitted));
  const std::vector<Errors> errors = cheap.under(unfitted);
  const Fits measure(cheap, std::vector(cheap.rows.size(), true));
  size_t next = 0;
  std::erase_if(hypotheses, [&](const Hypothesis& one) {
    // A gain would have shown there as much as anywhere.
    if (one.is_fitted()) return one.fault->is_general();
    return measure.misfit(errors[next++]) > measure.misfit(cheap.errors) + 0.3;
  });
}

// The few hypotheses that explain most of the start of one wrong reply.
Hypotheses screened(const Failure& failure, const std::vector<Witness>& chosen,
                    const Residuals& screen, const Timeline& whole) {
  constexpr size_t most = 4;
  const Witness& first = chosen.front();
  const size_t position = first.reply.prompt.size() - 1 + first.wrong_from.value_or(0);
  const Witness& shortest = failure.witnesses.front();
  std::optional<Residuals> cheap;
  if (const Reply start = shortened(shortest.reply, 6);
      3 * start.rows() < screen.batch.timeline.size() && shortest.wrong_from.value_or(SIZE_MAX) > 6)
    cheap.emplace(failure.standard, std::vector{start});
  Fits fits(screen, std::vector(screen.rows.size(), true));
  std::vector<Fit> ranked;
  for (Hypotheses& tier :
       failure.suppositions.all(whole, static_cast<int32_t>(position), failure.layer)) {
    if (cheap) drop_what_spoils(*cheap, tier);
    fits.add(tier, 10);
    ranked = fits.ranked();
    // Nothing could do clearly better than one that leaves only noise.
    const std::vector<bool> none(screen.rows.size());
    if (!ranked.empty() && pool_of(ranked[0].errors, none).rms() <
                               std::min(1.2, pool_of(screen.errors, none).rms() / 2))
      break;
  }
  const double unexplained = fits.misfit(screen.errors);
  Hypotheses finalists;
  for (const Fit& fit : ranked) {
    if (finalists.size() < most && 2 * (unexplained - fit.misfit) > unexplained - ranked[0].misfit)
      finalists.push_back(fit.hypothesis);
  }
  return finalists;
}

// Whether the errors under `better` are smaller, row by row, beyond what chance gives.
bool is_clearly_better(const Errors& better, const Errors& other) {
  double sum = 0;
  double squares = 0;
  for (size_t place = 0; place < better.size(); ++place) {
    const double gain =
        std::log((1 + mean_square(other[place])) / (1 + mean_square(better[place])));
    sum += gain;
    squares += gain * gain;
  }
  return sum > 2.5 * std::sqrt(squares);
}

// Any damage flattens the logits, which a temperature explains in part.
bool explains_much(const Fit& fit, const Residuals& residuals, const std::vector<bool>& was_used) {
  const Pool left = pool_of(fit.errors, was_used);
  const double before = pool_of(residuals.errors, was_used).rms();
  return left.rms() < before / 4 || (left.rms() < most_left * before && left.rms() < left.limit());
}

bool is_a_rival(const Fit& fit, const Fit& best) {
  const Fault& own = *fit.hypothesis.fault;
  // A general fault that does no better than a listed one is only another way to describe it. Two
  // factors in different layers are different causes, though.
  const bool is_another =
      own.is_general() ? best.hypothesis.fault->is_general() : &own != best.hypothesis.fault;
  return is_another && !is_clearly_better(best.errors, fit.errors);
}

std::string where_it_is(const Hypothesis& hypothesis, const reference::Graph& graph) {
  if (hypothesis.ops.size() == 1) {
    const std::string node = name_of(graph[hypothesis.ops.begin()->first]);
    return hypothesis.what.ends_with(node) ? "" : "at " + node;
  }
  std::set<std::string_view> jobs;
  for (const auto& [node, change] : hypothesis.ops) jobs.insert(job_of(graph[node]));
  return jobs.size() == 1 ? fmt::format("at each {}", *jobs.begin()) : "";
}

// The noise is measured again under the fault, since a broken model may magnify it.
std::optional<reports::Cause> confirmed(Hypothesis hypothesis, const Residuals& residuals,
                                        const std::vector<bool>& was_used) {
  const Residuals after(residuals.standard, residuals.batch.replies, hypothesis);
  const Pool with = pool_of(after.errors, was_used);
  const Pool without = pool_of(residuals.errors, was_used);
  // To pass is not enough, as the limits leave room for a fault that only resembles the true one.
  const double usual = 1.1 + 1 / std::sqrt(with.evidence);
  if (Scorecard(after).ratio() > 1 || !(with.rms() < std::min(usual, most_left * without.rms())))
    return std::nullopt;
  if (hypothesis.is_fitted())
    hypothesis.value = parse_real(fmt::format("{:.3g}", hypothesis.value), "a fitted value");
  reports::Cause cause = hypothesis.fault->as_cause(
      fmt::format(
          "with that fault, the errors of {} tokens that were not used to choose it are {:.2g} "
          "times the noise; without it, {:.3g}",
          with.rows, with.rms(), without.rms()),
      hypothesis.value, hypothesis.own,
      {hypothesis.what, where_it_is(hypothesis, residuals.standard.graph)});
  if (!hypothesis.advice.empty()) cause.advice = hypothesis.advice;
  return cause;
}

}  // namespace

void explain(const Failure& failure, reports::Finding& finding) {
  if (finding.ratio >= reports::infinite_ratio) return;  // a NaN says nothing of its source
  const std::vector<Witness> chosen = chosen_from(failure.witnesses);
  std::vector<Reply> replies(chosen.size());
  std::ranges::transform(chosen, replies.begin(), &Witness::reply);
  const Residuals residuals(failure.standard, replies);
  const size_t from = chosen.front().wrong_from.value_or(0);
  const bool is_plain = chosen.front().ratio > 2;  // so that a few tokens tell it
  const size_t screened_tokens = from + std::min(tokens_worth(is_plain ? 8 : 24, replies[0]),
                                                 (replies[0].output.size() - from + 1) / 2);
  const Hypotheses finalists = screened(
      failure, chosen, Residuals(failure.standard, {shortened(replies[0], screened_tokens)}),
      residuals.batch.timeline);

  // Every other token of the rest is held out.
  std::vector<bool> is_used(residuals.rows.size());
  for (size_t place = 0; place < is_used.size(); ++place)
    is_used[place] = place < screened_tokens || (place - screened_tokens) % 2 == 1;
  if (screened_tokens == is_used.size()) return;
  Fits fits(residuals, is_used);
  fits.add(finalists, 4);
  const std::vector<Fit> ranked = fits.ranked();
  size_t contenders = 0;
  for (const Fit& fit : ranked) {
    if (!explains_much(fit, residuals, is_used) || (contenders > 0 && !is_a_rival(fit, ranked[0])))
      continue;
    ++contenders;
    if (const std::string name(fit.hypothesis.fault->name);
        std::ranges::count(finding.candidates, name) == 0)
      finding.candidates.push_back(name);
  }
  if (contenders == 1) finding.cause = confirmed(ranked[0].hypothesis, residuals, is_used);
  if (finding.candidates.empty() || (!finding.cause && !failure.sign_of_other_weights.empty()))
    explain_as_noise(failure, residuals, finding);
  if (finding.cause) finding.candidates.clear();
}

}  // namespace lockstep::replies
