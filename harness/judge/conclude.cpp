#include "harness/judge/conclude.hpp"

#include "base/error.hpp"
#include "base/text.hpp"
#include "harness/trace/filter.hpp"
#include "reports/levels.hpp"

namespace lockstep {
namespace {

using reports::SiteStatus;

bool has_status(const reports::Verdict& verdict, SiteStatus status) {
  return std::ranges::count(verdict.sites, status, &reports::SiteResult::status) > 0;
}

// A row whose embedding alone was compared has been through no kernel, so it counts only if that is
// all there is.
size_t count_judged_rows(const std::vector<SiteJudgement>& sites, const Trace& trace,
                         bool is_a_shard) {
  const auto judged =
      std::ranges::count_if(sites, [](const SiteJudgement& site) { return site.result.judged(); });
  std::vector<bool> is_judged(trace.timeline.size());
  for (const SiteJudgement& site : sites) {
    const auto stored = trace.sites.find(site.site);
    if (stored != trace.sites.end() && !stored->second.stream.empty()) continue;
    if (site.result.judged() && ((judged == 1 && !is_a_shard) || site.site.name != sites::embed))
      site.rows.mark_in(is_judged);
  }
  return static_cast<size_t>(std::ranges::count(is_judged, true));
}

}  // namespace

std::string describe_backend(const Trace& trace) {
  const TraceInfo& info = trace.info;
  if (info.backend.empty()) return trace.name;
  return fmt::format("the {} backend{}", info.backend,
                     info.device.empty() ? "" : fmt::format(" ({})", info.device));
}

reports::Verdict start_verdict(const Trace& trace) {
  reports::Verdict verdict;
  verdict.candidate = trace.name;
  verdict.engine = trace.info.engine;
  if (!trace.info.backend.empty())
    verdict.candidate += fmt::format(", from {}", describe_backend(trace));
  for (const std::string_view fault : split(trace.info.injected, " "))
    verdict.injected.emplace_back(fault);
  verdict.rows = trace.timeline.size();
  verdict.steps = trace.timeline.step_sizes();
  const size_t bins = reports::bins_for(verdict.rows);
  for (size_t bin = 0; bin < bins; ++bin) {
    const RowInfo& first = trace.timeline[(bin * verdict.rows + bins - 1) / bins];
    verdict.tokens.push_back({first.position, first.token, {}});
  }
  if (trace.unchecked_datasets > 0) {
    verdict.notes.push_back(fmt::format("{} datasets have no checksum", trace.unchecked_datasets));
  }
  return verdict;
}

void conclude(reports::Verdict& verdict, const Trace& trace,
              const std::vector<SiteJudgement>& sites,
              const std::optional<reports::Finding>& token_difference) {
  for (const SiteJudgement& site : sites) {
    verdict.sites.push_back(site.result);
    verdict.reaches_logits =
        verdict.reaches_logits || (site.site.name == sites::logits && site.result.judged());
    // An inherited NaN is no news, unless its source was not judged.
    if (site.finding && (site.result.status == SiteStatus::Diverges || verdict.findings.empty())) {
      verdict.findings.push_back(*site.finding);
    }
  }
  verdict.judged_rows = count_judged_rows(sites, trace, verdict.shard.has_value());
  if (token_difference) verdict.findings.push_back(*token_difference);

  if (has_status(verdict, SiteStatus::Omitted) && verdict.rows > attention_weights_limit) {
    verdict.notes.push_back(
        fmt::format("past {} tokens, attn_scores and attn_probs are recorded only with --sites all",
                    attention_weights_limit));
  }
  if (verdict.findings.empty() && verdict.judged() == 0 && !verdict.shard) {
    throw NothingJudged("nothing was judged: {}",
                        has_status(verdict, SiteStatus::Unjudged)
                            ? "at every chosen site the rounding noise rivals the signal"
                            : "the trace holds none of the chosen sites");
  }
  verdict.outcome = verdict.findings.empty() ? reports::Outcome::Pass : reports::Outcome::Diverged;
}

}  // namespace lockstep
