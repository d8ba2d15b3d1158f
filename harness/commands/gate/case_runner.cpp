#include "harness/commands/gate/case_runner.hpp"

#include "base/error.hpp"
#include "base/files.hpp"
#include "base/mapped_file.hpp"
#include "harness/commands/bisect/sweep.hpp"
#include "harness/commands/check.hpp"
#include "harness/commands/diff.hpp"
#include "harness/commands/replies.hpp"
#include "harness/commands/verify.hpp"
#include "harness/commands/verify_calls.hpp"
#include "harness/judge/conclude.hpp"
#include "harness/run/backend_choice.hpp"
#include "harness/run/effect.hpp"
#include "harness/run/open_trace.hpp"
#include "harness/run/record.hpp"
#include "reports/findings.hpp"

namespace lockstep::gate {
namespace {

namespace fs = std::filesystem;
using reports::Verdict;

RunSpec spec_of(const Case& one, const fs::path& folder) {
  RunSpec spec;
  spec.options = {*one.judging.precision, one.judging.threads};
  spec.cache = parse_cache(*one.judging.cache);
  if (!one.command) return spec;
  spec.external = {*one.command};
  spec.external->folder = folder;
  spec.external->takes_batches = one.takes_batches;
  spec.external->pairing = {.may_fit = false, .map = one.map};
  spec.external->must_keep_steps = !one.input.steps.empty();
  if (one.timeout) spec.external->time_limit = std::chrono::seconds(*one.timeout);
  return spec;
}

// Null if it is stale and the case allows that.
std::unique_ptr<Trace> open_golden(const Case& one, const AnyModel& model, const Job& job,
                                   std::vector<std::string>& warnings) {
  const fs::path& file = one.golden->file;
  auto golden = fs::exists(file) ? open_trace(file) : nullptr;
  const std::string stale =
      golden ? why_stale(*golden, model, job, one.golden->recipe) : "there is no such file";
  if (stale.empty()) return golden;
  const std::string message =
      fmt::format("golden '{}' is stale: {}", file.filename().string(), stale);
  if (!one.allows.stale_golden) throw Error("{}; `gate --update` rewrites it", message);
  warnings.push_back(message + "; the reference was run in its place");
  return nullptr;
}

// Replay is the sharper, and names the cause. The golden also holds the loader and the reference to
// what they once gave.
Verdict judge_with_golden(const Case& one, const AnyModel& model, const RunSpec& spec,
                          const Job& job, const Trace& golden) {
  std::vector<Token> tokens;
  for (const RowInfo& row : golden.timeline.rows()) tokens.push_back(row.token);
  require_runnable(model, spec, job);
  const ScratchFolder scratch;
  const auto wants = [&](Site site) {
    return golden.sites.contains(site) ||
           (one.replays && one.judging.filter.records(site, tokens.size()));
  };
  const auto actual =
      capture(model, spec, job.forced(tokens), {scratch.path() / candidate_file, wants});

  DiffOptions by_limits{one.judging};
  by_limits.judge.filter = {};
  by_limits.judge.qk_order = resolve_qk_order(*actual, one.judging.qk_order, model.qk_order());
  by_limits.model = &model;
  by_limits.judge.replays = false;
  const std::optional<Verdict> replayed =
      one.replays ? std::optional(check(*actual, model, one.judging, tokens)) : std::nullopt;
  // A divergence is better news than a site that is missing.
  if (replayed) {
    by_limits.judge.allow_partial = one.allows.missing_sites || !replayed->findings.empty();
    by_limits.judge.names_causes = false;  // replay's advice is the one that is shown
  }
  Verdict verdict = diff(golden, *actual, by_limits);
  if (!replayed && !one.allows.partial && verdict.findings.empty() &&
      actual->timeline.size() < tokens.size())
    throw Error("the engine recorded only {} of the {} tokens", actual->timeline.size(),
                tokens.size());
  if (replayed && (verdict.findings.empty() || !replayed->findings.empty())) {
    const Verdict drift = std::exchange(verdict, *replayed);
    verdict.logit_drift = drift.logit_drift;
    verdict.layer_drift = drift.layer_drift;
    if (drift.findings.empty())
      verdict.notes.push_back(
          fmt::format("sites that are also within the golden's limits: {}", drift.judged()));
  } else if (replayed) {
    verdict.notes.emplace_back(
        "replay passes, so the model or the reference may have changed since the golden was made");
  }
  verdict.candidate = describe_backend(*actual);
  if (const auto other = find_other_steps(*actual, job)) verdict.warnings.push_back(*other);
  return verdict;
}

Verdict judge_job(const Case& one, const AnyModel& model, const RunSpec& spec, const Job& job) {
  std::vector<std::string> warnings;
  const auto golden = one.golden ? open_golden(one, model, job, warnings) : nullptr;
  Verdict verdict = golden ? judge_with_golden(one, model, spec, job, *golden)
                           : verify(model, spec, job, one.judging, {});
  verdict.warnings.insert(verdict.warnings.end(), warnings.begin(), warnings.end());
  return verdict;
}

// A sweep stands for the built-in questions.
Verdict judge_server(const Case& one, const AnyModel& model) {
  servers::Target target = with_numerics(*one.server, one.judging);
  if (one.timeout) target.limit = std::chrono::seconds(*one.timeout);
  servers::Wishes wishes{
      one.input.prompt ? encode_prompt(*one.input.prompt, model) : one.input.tokens,
      {},
      one.input.max_tokens};
  model.require_known(wishes.prompt);
  if (one.input.generated > 0) wishes.tokens = one.input.generated;
  return judge_interview(servers::interview(target, model, wishes, true), model, one.judging);
}

void hold_logits_to_limits(const Case& one, Verdict& verdict) {
  if (!one.max_kl && !one.max_mean_kl && !one.min_top1) return;
  if (!verdict.logit_drift || (one.min_top1 && !verdict.logit_drift->knows_top))
    throw Error("limits on KL and top-1 agreement need logits, from the engine and in any golden");
  const reports::LogitDrift& drift = *verdict.logit_drift;
  const auto require = [&](bool holds, const char* method, double limit, double actual,
                           double ratio) {
    if (holds) return;
    reports::Finding finding;
    finding.place = place_of({SiteKind::Logits});
    finding.method = method;
    finding.expected = finding.limit = limit;
    finding.actual = actual;
    finding.ratio = reports::bounded(ratio);
    finding.rows = drift.rows;
    verdict.findings.push_back(finding);
    verdict.outcome = reports::Outcome::Diverged;
  };
  if (const auto limit = one.max_kl)
    require(drift.largest_kl <= *limit, "max_kl", *limit, drift.largest_kl,
            drift.largest_kl / *limit);
  if (const auto limit = one.max_mean_kl)
    require(drift.mean_kl <= *limit, "max_mean_kl", *limit, drift.mean_kl, drift.mean_kl / *limit);
  if (const auto limit = one.min_top1)
    require(drift.top_agreement() >= *limit, "min_top1", *limit, drift.top_agreement(),
            *limit / drift.top_agreement());
}

void require_every_site(const Verdict& verdict) {
  std::vector<reports::Place> missing;
  for (const reports::SiteResult& site : verdict.sites) {
    if (site.status == reports::SiteStatus::Missing) missing.push_back(site.place);
  }
  if (missing.empty()) return;
  throw Error("the engine did not record {}; list the case's sites, or allow \"missing-sites\"",
              reports::by_site(missing));
}

}  // namespace

Job job_of(const Case& one, const AnyModel& model) {
  std::vector<Token> tokens =
      one.input.prompt ? encode_prompt(*one.input.prompt, model) : one.input.tokens;
  model.require_known(tokens);
  return plan_job(std::move(tokens), one.input.generated, one.input.steps);
}

Verdict run_case(const Case& one, const AnyModel& model, const fs::path& folder) {
  RunSpec spec = spec_of(one, folder);
  std::optional<std::string> note;
  const auto choose_for = [&](const engine::SessionLimits& limits) {
    if (!one.command) note = choose_backend(spec, one.backend, model, limits);
  };
  Verdict verdict;
  if (!one.input.files.empty() || (one.command && !one.golden && model.needs_calls())) {
    if (one.golden || one.input.is_sweep || one.server)
      throw Error("an image, audio or an encoder goes with no golden, sweep or server");
    verdict = verify_calls(model, one.model.spec, spec,
                           {one.input.files, one.input.prompt, one.input.tokens}, one.judging);
  } else if (one.server) {
    verdict = judge_server(one, model);
  } else if (one.input.is_sweep) {
    const SweepPlan plan(model, one.input.max_tokens);
    choose_for(plan.limits(spec));
    Sweep sweep(one.judging);
    sweep.run(model, one.model.name, spec, plan);
    verdict = std::move(sweep).finish();
  } else {
    const Job job = job_of(one, model);
    choose_for(session_limits(spec, job, one.judging.filter.records_attention_weights(job.rows())));
    verdict = judge_job(one, model, spec, job);
  }
  verdict.model = one.model.name;
  if (note) verdict.notes.push_back(*note);
  if (verdict.outcome == reports::Outcome::Pass) hold_logits_to_limits(one, verdict);
  if (verdict.outcome == reports::Outcome::Pass && !one.allows.missing_sites)
    require_every_site(verdict);
  return verdict;
}

std::string update_golden(const Case& one, const AnyModel& model) {
  const fs::path& file = one.golden->file;
  const auto before = fs::exists(file) ? open_trace(file) : nullptr;
  if (before && before->drift.empty())
    throw Error("'{}' is not a golden, and will not be overwritten", file.string());
  fs::create_directories(file.parent_path());
  const PendingOutput fresh(file);
  write_golden(model, job_of(one, model), one.golden->recipe, one.judging, fresh.path());
  if (before && MappedFile(file).text() == MappedFile(fresh.path()).text()) return "unchanged";
  std::string moved = before ? what_moved(*before, *open_trace(fresh.path())) : "new";
  fresh.commit();
  return moved;
}

}  // namespace lockstep::gate
