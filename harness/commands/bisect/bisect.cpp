#include "harness/commands/bisect/bisect.hpp"

#include "base/error.hpp"
#include "base/files.hpp"
#include "base/progress.hpp"
#include "harness/commands/check.hpp"
#include "harness/commands/verify.hpp"
#include "harness/run/record.hpp"
#include "reports/findings.hpp"

namespace lockstep {
namespace {

using reports::Finding;

// Whether smaller jobs diverge where `target` does.
class Reproducer {
 public:
  Reproducer(const AnyModel& model, const RunSpec& spec, JudgeOptions options,
             const Finding& target)
      : model_(model), spec_(spec), options_(std::move(options)), target_(target) {
    // Replay judges a layer without the others, unless a span reaches back into them.
    if (target.place.layer && !target.after)
      options_.filter = options_.filter.within_layer(*target.place.layer);
    options_.names_causes = target.is_pooled;
    options_.allow_partial = true;  // only the target's site matters
    options_.audits = false;
    options_.products = &quick_openblas_products;
  }

  bool operator()(const Job& job) {
    ++trials;
    const auto wants = [&](Site site) {
      return options_.filter.trusts(site) &&
             (site.layout() != SiteLayout::Keys || options_.filter.records(site, job.rows()));
    };
    try {
      const auto trace = capture(model_, spec_, job, {scratch_.path() / candidate_file, wants});
      return std::ranges::any_of(
          check(*trace, model_, options_, job.tokens).findings,
          [&](const Finding& found) { return site_at(found.place) == site_at(target_.place); });
    } catch (const Error&) {
      throw_if_interrupted();
      ++unjudged;
      return false;
    }
  }

  size_t trials = 0;
  size_t unjudged = 0;

 private:
  const AnyModel& model_;
  const RunSpec& spec_;
  JudgeOptions options_;
  const Finding& target_;
  ScratchFolder scratch_;
};

// The logits are judged on their own, across the whole model, with and without the suspect ops.
std::optional<reports::Blame> prove_blame(const AnyModel& model, RunSpec spec, const Job& job,
                                          JudgeOptions options, const reports::Verdict& verdict) {
  const reports::FoldedFault fault = reports::fold(verdict).front();
  const bool is_one_op = !fault.first->after && fault.first->method == "replay";
  if (spec.external || model.is_described() || !is_one_op) return {};
  options.filter = SiteFilter("", "logits");
  options.names_causes = options.audits = false;
  const reports::Verdict before = verify(model, spec, job, options, {});
  for (const reports::Place& place : fault.places) {
    const Site site = site_at(place);
    spec.from_reference.insert(
        site.layout() == SiteLayout::Keys ? Site{SiteKind::AttnContext, site.layer} : site);
  }
  const reports::Verdict after = verify(model, spec, job, options, {});
  if (!before.logit_drift || !after.logit_drift) return {};
  reports::Blame blame{{},
                       !before.findings.empty(),
                       after.findings.empty(),
                       before.logit_drift->relative,
                       after.logit_drift->relative};
  for (const Site site : spec.from_reference) blame.replaced.push_back(place_of(site));
  return blame;
}

}  // namespace

reports::Verdict bisect(const AnyModel& model, const RunSpec& spec, const Job& job,
                        const JudgeOptions& options) {
  return bisect_with(shrink, model, spec, job, options);
}

reports::Verdict bisect_with(decltype(shrink) shrinker, const AnyModel& model, const RunSpec& spec,
                             const Job& job, const JudgeOptions& options) {
  const RunSpec exact = RunSpec::of_reference(compute_for(options, model, job.rows()));
  const Job whole = job.generated == 0 ? job : job.forced(run(model, exact, job, nullptr).tokens);
  reports::Verdict original = verify(model, spec, whole, options, {});
  if (original.findings.empty()) return original;

  const Finding& target = original.findings.front();
  Reproducer reproducer(model, spec, options, target);
  if (!reproducer(whole))
    throw Error("the divergence at {} did not happen again; try `invariants`",
                reports::name_of(target.place));
  Progress progress("shrinking");
  const Job smallest = shrinker(
      whole, static_cast<size_t>(std::max(target.position, 0)) + 1, [&](const Job& smaller) {
        progress.update(1 -
                        static_cast<double>(smaller.rows()) / static_cast<double>(whole.rows()));
        return reproducer(smaller);
      });

  // Of several planted faults, some may change nothing in so small a job.
  RunSpec lenient = spec;
  lenient.faults_must_show = false;
  reports::Verdict verdict = verify(model, lenient, smallest, options, {});
  // So few values may be too little evidence for what the whole input showed.
  for (Finding& finding : verdict.findings) {
    if (finding.cause || !target.cause || site_at(finding.place) != site_at(target.place)) continue;
    finding.cause = target.cause;
    finding.cause->evidence.insert(0, "on the whole input, ");
    finding.candidates.clear();
  }
  verdict.bisection = {whole.rows(), reproducer.trials, smallest.tokens, smallest.steps, {}};
  try {
    verdict.bisection->blame = prove_blame(model, lenient, whole, options, original);
  } catch (const Error& error) {
    throw_if_interrupted();
    verdict.notes.push_back(fmt::format("blame was not tested: {}", error.what()));
  }
  if (reproducer.unjudged > 0)
    verdict.notes.push_back(fmt::format(
        "smaller inputs that could not be judged, and were passed over: {}", reproducer.unjudged));
  return verdict;
}

}  // namespace lockstep
