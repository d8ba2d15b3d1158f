#include "harness/judge/by_replies.hpp"

#include "base/error.hpp"
#include "base/progress.hpp"
#include "harness/judge/conclude.hpp"
#include "harness/judge/provenance.hpp"
#include "harness/replay/power.hpp"
#include "harness/replies/explain.hpp"

namespace lockstep {
namespace {

using replies::Residuals;
using replies::Scorecard;

// A batch at a time, so that memory does not grow with their number.
void for_each_batch(const Replies& all, const std::function<void(std::vector<Reply>)>& take) {
  constexpr size_t most_rows = 768;
  Progress progress("judging the replies");
  std::vector<Reply> batch;
  size_t rows = 0;
  size_t done = 0;
  const auto finish = [&] {
    take(std::exchange(batch, {}));
    progress.update(static_cast<double>(done += std::exchange(rows, 0)) /
                    static_cast<double>(all.rows));
  };
  all.for_each([&](Reply reply) {
    if (!batch.empty() && rows + reply.rows() > most_rows) finish();
    rows += reply.rows();
    batch.push_back(std::move(reply));
  });
  finish();
}

// The least error in each attention and FFN that would have failed all the replies together. How
// far it moves the logprobs is measured on the start of one reply, with most of its prompt left
// out.
std::vector<Sight> sights_of(const replies::Standard& standard,
                             const replies::Suppositions& suppositions, const Scorecard& card) {
  constexpr double step = 1.0 / 8;
  constexpr ptrdiff_t prompt_kept = 8;
  const auto& witnesses = card.witnesses();
  Reply probe = std::ranges::max(witnesses, {}, [](const auto& one) {
                  return one.reply.output.size();
                }).reply;
  probe = replies::shortened(probe, probe.output.front().top.size() > 1 ? 16 : 48);
  if (std::ssize(probe.prompt) > prompt_kept)
    probe.prompt.erase(probe.prompt.begin() + 1, probe.prompt.end() - prompt_kept + 1);
  Hypotheses gains = suppositions.gains();
  for (Hypothesis& gain : gains) gain.value = 1 - step;
  const Residuals residuals(standard, {probe}, {}, gains);
  const double room =
      std::sqrt(std::pow(card.whole().limit(), 2) - std::pow(card.whole().rms(), 2));
  std::vector<Sight> sights;
  for (size_t i = 0; i < gains.size(); ++i) {
    replies::Pool moved;
    for (size_t place = 0; place < residuals.errors.size(); ++place) {
      std::vector<double> change = residuals.errors[place];
      std::ranges::transform(change, residuals.under_others[i][place], change.begin(),
                             std::minus());
      moved.add(change);
    }
    sights.push_back({standard.graph[gains[i].ops.begin()->first].site, step * room / moved.rms()});
  }
  return sights;
}

reports::NumericsUsed numerics_used(const Replies& replies, reports::NumericsUsed used) {
  if (used.source == "trace") used.source = replies.source_of_numerics;
  if (used.source != "trace") used.declared.clear();
  return used;
}

}  // namespace

reports::Verdict judge_by_replies(const reference::Graph& graph, const Trace& trace,
                                  const JudgeOptions& options) {
  const Replies& all = *trace.replies;
  const ResolvedNumerics numerics = resolve_numerics(trace, options);
  if (numerics.numerics.cache.mixed)
    throw Error("replies do not show when a mixed cache quantises");
  const auto* products =
      options.products != nullptr ? options.products : &reference::scalar_products;
  const replies::Standard standard{graph, numerics.numerics, {options.threads, in_f32(products)}};

  std::optional<replies::Suppositions> suppositions;
  Hypotheses directions;
  std::optional<Scorecard> card;
  for_each_batch(all, [&](std::vector<Reply> batch) {
    if (!card) {
      suppositions.emplace(standard, batch.front().temperature);
      directions = suppositions->directions(replies::Batch(batch).timeline);
      card.emplace(all.count, all.output_tokens, directions);
    }
    card->add(Residuals(standard, std::move(batch), {}, directions));
  });

  reports::Verdict verdict = start_verdict(trace);
  verdict.method = "replies";
  verdict.rows = all.output_tokens;
  verdict.judged_rows = all.output_tokens;
  verdict.reaches_logits = true;
  verdict.products = products->name();
  verdict.numerics = numerics_used(all, numerics.used);
  verdict.logit_drift = card->drift();
  verdict.replies = {all.count, card->kl_of_noise(), card->tests(), all.assumed, {}};
  Ledger ledger(trace.timeline);
  enter_origin_of_graph(verdict, ledger, trace, graph.origin, card->ratio() > 1);
  ledger.trust("the sampler");

  SiteJudgement logits{{sites::logits}, {place_of({sites::logits})}, card->finding()};
  logits.result.ratio = card->ratio();
  if (logits.finding) {
    logits.result.status = reports::SiteStatus::Diverges;
    if (options.names_causes)
      replies::explain({standard, *suppositions, card->witnesses(), options.faulty_layer,
                        all.sign_of_other_weights},
                       *logits.finding);
    verdict.findings.push_back(*logits.finding);
  } else if (options.audits) {
    logits.sights = sights_of(standard, *suppositions, *card);
    enter_power({logits}, ledger, verdict);
  }
  verdict.sites = {logits.result};
  verdict.outcome = logits.finding ? reports::Outcome::Diverged : reports::Outcome::Pass;
  if (!ledger.gaps().empty() && !options.allow_partial)
    throw Error(
        "the replies are too few or too noisy: any attention or FFN could be missing unseen; {}",
        options.excuse_for_gaps);
  for (const std::string& gap : ledger.gaps()) ledger.trust("a gap: " + gap);
  verdict.trusted = ledger.trusted();
  return verdict;
}

}  // namespace lockstep
