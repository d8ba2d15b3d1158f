#include "harness/commands/verify.hpp"

#include "base/error.hpp"
#include "base/files.hpp"
#include "harness/commands/check.hpp"
#include "harness/compare/drift.hpp"
#include "harness/judge/conclude.hpp"
#include "harness/run/effect.hpp"
#include "harness/run/open_trace.hpp"
#include "harness/run/record.hpp"

namespace lockstep {

void explain_after_reset(reports::Verdict& verdict, const AnyModel& model, const RunSpec& spec,
                         const Job& job, const JudgeOptions& options) {
  if (!job.follows_reset || verdict.findings.empty() || !options.names_causes) return;
  const ScratchFolder scratch;
  const auto wants = [&](Site site) { return options.filter.records(site, job.rows()); };
  const auto trace = capture(model, spec, job.with_reset_recorded(model.vocab()),
                             {scratch.path() / candidate_file, wants});
  for (const reports::Finding& explained : check(*trace, model, options).findings) {
    for (reports::Finding& finding : verdict.findings) {
      if (!finding.cause && site_at(finding.place) == site_at(explained.place))
        finding.cause = explained.cause;
    }
  }
}

reports::Verdict verify(const AnyModel& model, const RunSpec& candidate, const Job& job,
                        const JudgeOptions& options,
                        const std::optional<std::filesystem::path>& out) {
  if (candidate.backend == BackendKind::Reference) {
    throw Error("verify holds an optimised backend to the reference; choose avx, cuda or auto");
  }
  require_within(options.filter, model);
  require_runnable(model, candidate, job);
  // Both traces are finished before either replaces an older one, so that they stay a pair.
  const ScratchFolder scratch(out.value_or(std::filesystem::temp_directory_path()));
  if (!model.takes_tokens()) {
    reports::Verdict verdict = check(
        *capture(model, candidate, job, {scratch.path() / candidate_file, {}}), model, options);
    if (out) std::filesystem::rename(scratch.path() / candidate_file, *out / candidate_file);
    return verdict;
  }

  const auto shows_drift = [](Site site) {
    return site.name == SiteKind::LayerOut || site.name == SiteKind::Logits;
  };
  const auto is_needed = [&](Site site) {
    return shows_drift(site) || options.filter.records(site, job.rows());
  };
  const RunSpec exact = RunSpec::of_reference(compute_for(options, model, job.rows()));
  const Recording exact_recording{scratch.path() / reference_file, [&](Site site) {
                                    return out ? is_needed(site) : shows_drift(site);
                                  }};
  const Job forced = job.forced(record_trace(model, exact, job, exact_recording).tokens);
  const auto actual =
      capture(model, candidate, forced, {scratch.path() / candidate_file, is_needed});

  const auto expected = open_trace(scratch.path() / reference_file);
  reports::Verdict verdict = check(*actual, model, options, forced.tokens);
  explain_after_reset(verdict, model, candidate, forced, options);
  verdict.candidate = describe_backend(*actual);
  if (const auto other = find_other_steps(*actual, forced)) verdict.warnings.push_back(*other);
  const QkOrder order = model.qk_order();
  // Drift needs sites of the right shapes, which a verdict on the positions has not checked.
  if (!verdict.sites.empty())
    measure_drift({{*expected, order, order},
                   {*actual, order, order},
                   {expected->timeline, actual->timeline},
                   {options.threads}},
                  verdict);

  if (!candidate.injections.empty() && verdict.findings.empty())
    verdict.warnings.emplace_back(planted_fault_unseen);
  if (out) {
    for (const char* file : {reference_file, candidate_file})
      std::filesystem::rename(scratch.path() / file, *out / file);
    verdict.notes.push_back(
        fmt::format("{} and {} are in {}", reference_file, candidate_file, out->string()));
  }
  return verdict;
}

}  // namespace lockstep
