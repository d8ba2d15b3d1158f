#include "harness/judge/by_limits.hpp"

#include "base/error.hpp"
#include "harness/replay/drift_limits.hpp"

namespace lockstep {

std::vector<SiteJudgement> judge_by_limits(reports::Verdict& verdict, const TracePair& traces,
                                           const JudgeOptions& options) {
  // Replay reproduces a declared cache's rounding, and so tests the claim. Here it would only widen
  // the limits, which a stated precision forbids.
  JudgeOptions stated = options;
  if (stated.precision && !stated.cache && !options.limits)
    stated.cache = stated.profile != nullptr ? stated.profile->numerics.cache.name() : "f32";
  const ResolvedNumerics numerics = resolve_numerics(*traces.actual, stated);
  Limits limits = Limits::general_drift(numerics.numerics);
  if (options.limits) {
    limits = *options.limits;
  } else if (!traces.expected->drift.empty()) {
    limits = {.kind = Limits::Kind::Golden,
              .weights = drift_weights(*traces.expected, numerics.numerics)};
  } else if (!options.precision && options.profile == nullptr) {
    const Limits own = Limits::general_drift(resolve_numerics(*traces.expected, {}).numerics);
    limits.relative = std::max(limits.relative, own.relative);
  }
  if (std::isinf(limits.relative)) {
    throw Error("{} drifts too far for any general limit; give --model, or --rtol and --atol",
                numerics.numerics.has_schemes() || is_fp8(numerics.numerics.cache.type)
                    ? "an engine that quantises"
                    : "a 4-bit cache");
  }
  verdict.method = limits.method();
  verdict.numerics = numerics.used;
  return compare(traces, options.filter, limits);
}

}  // namespace lockstep
