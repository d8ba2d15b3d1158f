#include "harness/commands/diff.hpp"

#include "base/error.hpp"
#include "harness/commands/advice.hpp"
#include "harness/commands/check.hpp"
#include "harness/commands/conclude.hpp"
#include "harness/commands/provenance.hpp"
#include "harness/compare/drift.hpp"
#include "harness/diagnosis/causes.hpp"
#include "harness/replay/drift_limits.hpp"
#include "harness/trace/identity.hpp"
#include "reports/wording.hpp"

namespace lockstep {
namespace {

bool both_known_and_differ(const std::string& a, const std::string& b) {
  return !a.empty() && !b.empty() && a != b;
}

// Returns whether the weights differ, which the options may allow.
bool require_same_model(const Trace& expected, const Trace& actual, const DiffOptions& options) {
  if (both_known_and_differ(expected.info.architecture_id, actual.info.architecture_id)) {
    throw Error("the traces are of different models: another architecture ({})",
                first_difference(expected.info.config, actual.info.config));
  }
  const bool other_weights =
      both_known_and_differ(expected.info.weights_id, actual.info.weights_id);
  if (other_weights && !options.allow_different_weights) {
    throw Error(
        "the traces are of different models: other weights; --allow-different-weights compares "
        "them anyway");
  }
  return other_weights;
}

void require_complete(const Trace& expected, const Trace& actual, const Pairing& pairing,
                      const SiteFilter& filter) {
  const auto refuse = [&](const std::string& what) {
    throw Error("'{}' lacks {} that '{}' has; --sites, --layers or --allow-partial excuses that",
                actual.name, what, expected.name);
  };
  // A wrong token or position explains missing rows, and is the better news.
  if (pairing.only_expected > 0 && !pairing.token_difference &&
      !find_position_fault(actual.timeline)) {
    throw Error("'{}' lacks {} of the {} rows of '{}'; --allow-partial excuses that", actual.name,
                pairing.only_expected, expected.timeline.size(), expected.name);
  }
  for (const auto& [site, stored] : expected.sites) {
    if (!filter.judges(site) || site.layout() == SiteLayout::Keys) continue;
    const RowSet held = actual.rows_of(site);
    const bool is_optional = !site.name.is_built_in() && !filter.named_sites().contains(site.name);
    if (held.empty() && is_optional) continue;
    if (held.empty()) refuse(fmt::format("the site '{}'", site.path()));
    for (const auto& [expected_row, row] : pairing.comparable) {
      if (!stored.rows.contains(expected_row) || held.contains(row)) continue;
      // Most engines carry only the last row on to the logits.
      if (site.name.follows_layers() && !actual.timeline.is_last(row)) continue;
      refuse(fmt::format("the row of '{}' at position {}", site.path(),
                         actual.timeline[row].position));
    }
  }
}

// The model that either trace records, if it is still where it was and still the same.
std::unique_ptr<AnyModel> find_recorded_model(const Trace& expected, const Trace& actual,
                                              const SpecOptions& how, std::string& why_not) {
  for (const Trace* trace : {&actual, &expected}) {
    if (trace->info.model.empty()) continue;
    try {
      auto model = std::make_unique<AnyModel>(trace->info.model, how);
      require_made_by(*trace, *model);
      model->sites(actual.timeline.longest());  // which fails here if its graph is not to be had
      return model;
    } catch (const Error& error) {
      why_not = error.what();
    }
  }
  return nullptr;
}

void require_sound(const Trace& expected, const AnyModel& model, JudgeOptions options) {
  options.precision.reset();
  options.cache.reset();
  options.profile = nullptr;
  options.numerics.clear();
  options.names_causes = options.audits = false;
  options.qk_order.reset();
  reports::Verdict unused;
  Obligations unkept(expected, &model, options);
  for (const SiteJudgement& site :
       replay_into(unused, unkept, expected, model, options, expected.all_rows())) {
    if (!site.finding) continue;
    throw Error(
        "the expected trace '{}' itself fails replay at {}, position {}; are the traces in the "
        "right order?",
        expected.name, site.result.place.path(), site.finding->position);
  }
}

std::vector<SiteJudgement> judge_by_limits(reports::Verdict& verdict, const TracePair& traces,
                                           const DiffOptions& options) {
  // Replay reproduces a declared cache's rounding, and so tests the claim. Here it would only widen
  // the limits, which a stated precision forbids.
  JudgeOptions stated = options.judge;
  if (stated.precision && !stated.cache && !options.limits)
    stated.cache = stated.profile != nullptr ? stated.profile->numerics.cache.name() : "f32";
  const ResolvedNumerics numerics = resolve_numerics(*traces.actual, stated);
  Limits limits = Limits::general_drift(numerics.numerics);
  if (options.limits) {
    limits = *options.limits;
  } else if (!traces.expected->drift.empty()) {
    limits = {.kind = Limits::Kind::Golden,
              .weights = drift_weights(*traces.expected, numerics.numerics)};
  } else if (!options.judge.precision && options.judge.profile == nullptr) {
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
  return compare(traces, options.judge.filter, limits);
}

}  // namespace

reports::Verdict diff(const Trace& expected, const Trace& actual, const DiffOptions& options) {
  const bool other_weights = require_same_model(expected, actual, options);
  if (const auto fault = find_position_fault(expected.timeline)) {
    throw Error("the expected trace '{}' has position {} where {} is due", expected.name,
                fault->actual, fault->expected);
  }
  if (const auto layers = setting_of(expected.info.config, "layers"))
    options.judge.filter.require_layers_within(*layers);

  if (options.model == nullptr) options.judge.filter.require_names_among(expected.sites_in_order());
  std::string why_no_model;
  const auto recorded =
      options.model == nullptr
          ? find_recorded_model(expected, actual, options.recorded_model, why_no_model)
          : nullptr;
  const AnyModel* model = options.model != nullptr ? options.model : recorded.get();
  const Pairing pairing(expected.timeline, actual.timeline);
  if (!options.judge.allow_partial && !options.judge.allows_missing_sites)
    require_complete(expected, actual, pairing, options.judge.filter);
  if (options.model != nullptr && !other_weights) {
    require_made_by(expected, *model);
    require_made_by(actual, *model);
  }

  const QkOrder fallback = model != nullptr
                               ? model->qk_order()
                               : resolve_qk_order(actual, options.judge.qk_order, QkOrder::Halves);
  const QkOrder expected_order = resolve_qk_order(expected, {}, fallback);
  const QkOrder actual_order = resolve_qk_order(
      actual, options.judge.qk_order, options.model != nullptr ? fallback : expected_order);
  const AlignedTrace aligned_expected(expected, expected_order, actual_order);
  const AlignedTrace aligned_actual(actual, actual_order, actual_order);
  const TracePair traces{aligned_expected, aligned_actual, pairing, {options.judge.threads}};

  reports::Verdict verdict = start_verdict(actual, model);
  Obligations obligations(actual, model, options.judge);
  if (diverges_at_positions(verdict, actual, model)) {
    obligations.close(verdict);
    return verdict;
  }
  measure_drift(traces, verdict);
  if (other_weights && !options.limits) {
    verdict.error =
        "nothing was judged: traces of different weights need --rtol, --atol or --exact";
    return verdict;
  }

  std::vector<SiteJudgement> sites;
  if (model != nullptr && !options.limits && options.replays) {
    // A golden comes from the reference, and may keep too few sites for replay to be quick.
    if (expected.drift.empty()) require_sound(expected, *model, options.judge);
    JudgeOptions judge = options.judge;
    judge.qk_order = actual_order;
    sites = replay_into(verdict, obligations, actual, *model, judge, pairing.before_difference);
  } else {
    sites = judge_by_limits(verdict, traces, options);
    if (!options.limits && options.replays && !why_no_model.empty())
      verdict.notes.push_back("no replay: " + why_no_model);
    enter_origin_of_tensors(verdict, obligations.ledger, actual, options.judge.filter, sites);
    if (pairing.only_actual > 0) {
      obligations.ledger.trust(fmt::format("{} that the expected trace lacks",
                                           reports::counted(pairing.only_actual, "row")));
    }
  }
  if (pairing.only_expected > 0) {
    obligations.ledger.trust(fmt::format("{} that only the expected trace has",
                                         reports::counted(pairing.only_expected, "row")));
  }
  const size_t vocab = model != nullptr
                           ? model->vocab()
                           : setting_of(expected.info.config, "vocab").value_or(SIZE_MAX);
  std::optional<reports::Finding> token = wrong_choice(verdict, obligations.ledger, actual, vocab);
  if (!token && pairing.token_difference) {
    token = pairing.token_difference;
    explain_tokens(*token, expected.timeline, actual.timeline,
                   model != nullptr ? model->bos() : std::nullopt);
  }
  conclude(verdict, model, sites, token);
  obligations.enter(sites, verdict);
  obligations.close(verdict);
  if (options.limits) return verdict;
  suggest_option(verdict, actual, actual_order, options.judge, [&](const JudgeOptions& other) {
    DiffOptions again = options;
    again.judge = other;
    return diff(expected, actual, again);
  });
  return verdict;
}

}  // namespace lockstep
