#include "reports/verdict_fields.hpp"

#include <algorithm>
#include <map>

#include "reports/finding_fields.hpp"
#include "reports/findings.hpp"
#include "reports/json.hpp"
#include "reports/site_fields.hpp"

namespace lockstep::reports::encoding {
namespace {

using enum Presence;

// Values with an encoding or a check of their own.

Encoding schema_number() {
  return {[] { return Json(1); },
          [](const Parsed& json) {
            if (json != 1)
              throw std::runtime_error(
                  fmt::format("schema {} is not supported; this release reads 1", json.dump()));
          },
          [] {
            return Json{{"const", 1}};
          }};
}

Encoding paths_with(const Verdict& verdict, SiteStatus status) {
  std::vector<std::string> paths;
  for (const SiteResult& site : verdict.sites) {
    if (site.status == status) paths.push_back(site.place.path());
  }
  return derived(paths);
}

Encoding share_with_same_top(LogitDrift& drift) {
  return {[&] { return drift.knows_top ? Json(drift.top_agreement()) : Json(); },
          [&](const Parsed& json) {
            drift.knows_top = !json.is_null();
            const double share = drift.knows_top ? std::clamp(json.get<double>(), 0.0, 1.0) : 0;
            drift.same_top =
                static_cast<size_t>(std::round(share * static_cast<double>(drift.rows)));
          },
          [] {
            return Json{{"type", Json::array({"number", "null"})}};
          }};
}

Encoding shared_finding(Finding& finding) {
  return defined_at(encoding::fields_of(finding), "#/$defs/finding");
}

Encoding finding_or_null(std::optional<Finding>& finding) {
  return nullable(finding, shared_finding);
}

// Refusing a gate here also bounds how deep the reader goes.
Encoding verdict_of_case(Verdict& verdict) {
  Encoding result = defined_at(encoding::fields_of(verdict), "#");
  result.read = [read = std::move(result.read)](const Parsed& json) {
    if (json.contains("gate")) throw std::runtime_error("a case holds a gate");
    read(json);
  };
  return result;
}

void require_shard_in_range(size_t index, size_t count) {
  if (index == 0 || index > count || count > most_shards)
    throw std::runtime_error("its shard is out of range");
}

void require_findings_to_fit(const Verdict& verdict) {
  if (verdict.findings.empty() == (verdict.outcome == Outcome::Diverged))
    throw std::runtime_error("its findings contradict its verdict");
}

// The map of sites has one cell for each, and is drawn from left to right.
void require_rising_layers(const std::vector<SiteResult>& sites) {
  std::map<std::pair<std::string, bool>, int> first_free;
  for (const SiteResult& site : sites) {
    const int layer = site.place.layer.value_or(0);
    if (layer <
        std::exchange(first_free[{site.place.site, site.place.layer.has_value()}], layer + 1))
      throw std::runtime_error(fmt::format("'{}' is repeated or out of order", site.place.path()));
  }
}

// The fields of each struct: key, encoding and presence.

Encoding fields_of(FoldedFault& fault) {
  return object({
      {"cause", derived(fault.first ? fault.first->cause : std::nullopt, id_or_null)},
      {"sites", list(fault.places, path_of)},
  });
}

Encoding fields_of(LogitDrift& drift) {
  return object({
      {"rows", plain(drift.rows), Needed},
      {"top1_agreement", share_with_same_top(drift), Needed},
      {"relative", figure(drift.relative), Needed},
      {"max_abs", figure(drift.largest_difference), Needed},
      {"kl_mean", figure(drift.mean_kl), Needed},
      {"kl_max", figure(drift.largest_kl), Needed},
  });
}

Encoding fields_of(LayerDrift& drift) {
  return object({
      {"layer", plain(drift.layer), Needed},
      {"relative", figure(drift.relative), Needed},
  });
}

Encoding fields_of(NumericsUsed& numerics) {
  return object({
      {"precision", plain(numerics.precision), Needed},
      {"kv", plain(numerics.kv), Needed},
      {"attention", one_of(plain(numerics.attention), {"eager", "fused"}), Needed},
      {"profile", text_or_null(numerics.profile)},
      {"source", one_of(plain(numerics.source), {"flags", "trace", "inferred", "assumed"}), Needed},
      {"declared", plain(numerics.declared)},
      {"weights", text_or_null(numerics.weights)},
      {"activations", text_or_null(numerics.activations)},
  });
}

Encoding fields_of(Invariant& invariant) {
  return object({
      {"name", plain(invariant.name), Needed},
      {"claim", plain(invariant.claim)},
      {"method", plain(invariant.method), Needed},
      {"holds", derived(!invariant.first)},
      {"first", finding_or_null(invariant.first), Needed},
  });
}

Encoding fields_of(Blame& blame) {
  return object({
      {"replaced", list(blame.replaced, path_of), Needed},
      {"showed", plain(blame.showed), Needed},
      {"recovers", plain(blame.recovers), Needed},
      {"drift_before", figure(blame.drift_before), Needed},
      {"drift_after", figure(blame.drift_after), Needed},
  });
}

Encoding fields_of(Bisection& bisection) {
  return object({
      {"original_rows", plain(bisection.original_rows), Needed},
      {"trials", plain(bisection.trials), Needed},
      {"tokens", plain(bisection.tokens), Needed},
      {"steps", plain(bisection.steps), Needed},
      {"blame", nullable(bisection.blame, fields_of), Needed},
  });
}

Encoding fields_of(SweepFailure& failure) {
  return object({
      {"model", plain(failure.model), Needed},
      {"rows", plain(failure.rows), Needed},
      {"context", plain(failure.context), Needed},
  });
}

Encoding fields_of(Sweep& sweep) {
  return object({
      {"models", plain(sweep.models), Needed},
      {"sizes", plain(sweep.sizes), Needed},
      {"runs", plain(sweep.runs), Needed},
      {"rows", plain(sweep.rows), Needed},
      {"failures", list(sweep.failures, fields_of), Needed},
  });
}

Encoding fields_of(ReplyTest& test) {
  return object({
      {"by", plain(test.by), Needed},
      {"name", plain(test.name), Needed},
      {"rows", plain(test.rows), Needed},
      {"error", figure(test.error), Needed},
      {"limit", figure(test.limit), Needed},
      {"wrong_from", nullable(test.wrong_from)},
  });
}

Encoding fields_of(Cut& cut) {
  return object({
      {"first_layer", plain(cut.first_layer), Needed},
      {"layers", plain(cut.layers), Needed},
      {"ratio", figure(cut.ratio), Needed},
  });
}

Encoding fields_of(RepliesJudged& replies) {
  const auto check = [&] {
    if (replies.tests.empty()) throw std::runtime_error("its replies have no tests");
  };
  return object({
      {"count", plain(replies.count), Needed},
      {"kl_of_rounding", figure(replies.kl_of_rounding), Needed},
      {"assumed", plain(replies.assumed)},
      {"tests", after_reading(list(replies.tests, fields_of), check), Needed},
      {"cuts", list(replies.cuts, fields_of), Sparse},
  });
}

Encoding fields_of(GateCase& one) {
  return object({
      {"name", plain(one.name), Needed},
      {"skipped", plain(one.is_skipped), Needed},
      {"may_be_skipped", plain(one.may_be_skipped), Needed},
      {"result", verdict_of_case(one.verdict), Needed},
  });
}

Encoding fields_of(Gate& gate) {
  return object({
      {"manifest", text_or_null(gate.manifest)},
      {"manifest_id", text_or_null(gate.manifest_id)},
      {"shard", plain(gate.shard), Needed},
      {"shards",
       after_reading(plain(gate.shards), [&] { require_shard_in_range(gate.shard, gate.shards); }),
       Needed},
      {"updates", plain(gate.updates), Needed},
      {"cases", list(gate.cases, fields_of), Needed},
  });
}

Encoding fields_of(Shard& shard) {
  return object({
      {"index", plain(shard.index), Needed},
      {"count",
       after_reading(plain(shard.count), [&] { require_shard_in_range(shard.index, shard.count); }),
       Needed},
      {"job", plain(shard.job), Needed},
  });
}

Encoding coverage_of(Verdict& verdict) {
  return object({
      {"judged", derived(verdict.judged()), Promised},
      {"rows", nullable(verdict.judged_rows)},
      {"missing", paths_with(verdict, SiteStatus::Missing), Promised},
      {"unjudged", paths_with(verdict, SiteStatus::Unjudged), Promised},
      {"omitted", paths_with(verdict, SiteStatus::Omitted)},
      {"reaches_logits", plain(verdict.reaches_logits), Promised},
      {"of_tokens", plain(verdict.is_of_tokens)},
      {"sees", nullable(verdict.sees)},
      {"trusted", plain(verdict.trusted)},
  });
}

Encoding drift_of(Verdict& verdict) {
  return object({
      {"logits", nullable(verdict.logit_drift, fields_of), Needed},
      {"layers", list(verdict.layer_drift, fields_of), Needed},
  });
}

Encoding run_of(Verdict& verdict) {
  return object({
      {"model", text_or_null(verdict.model)},
      {"candidate", text_or_null(verdict.candidate)},
      {"engine", text_or_null(verdict.engine)},
      {"graph", text_or_null(verdict.graph)},
      {"injected", plain(verdict.injected)},
      {"rows", plain(verdict.rows)},
      {"steps", plain(verdict.steps)},
      {"products", text_or_null(verdict.products)},
  });
}

Encoding error_of(Verdict& verdict) {
  return object({{"message", plain(verdict.error), Promised}});
}

Encoding each_fault(std::vector<FoldedFault>& faults) { return list(faults, fields_of); }

}  // namespace

Encoding fields_of(Verdict& verdict) {
  const char* tokens = "The first row of each stretch of a detail's levels.";
  const auto check_findings = [&] { require_findings_to_fit(verdict); };
  const auto check_sites = [&] { require_rising_layers(verdict.sites); };
  std::optional<Finding> first;
  if (!verdict.findings.empty()) first = verdict.findings.front();
  return object({
      {"schema", schema_number(), Essential},
      {"verdict", named(verdict.outcome, outcome_names), Essential},
      {"error", when(verdict.outcome == Outcome::Error, error_of(verdict)), Sparse},
      {"first", derived(first, finding_or_null), Promised},
      {"findings", after_reading(list(verdict.findings, shared_finding), check_findings),
       Essential},
      {"faults", derived(fold(verdict), each_fault)},
      {"method", text_or_null(verdict.method)},
      {"claim", text_or_null(verdict.claim)},
      {"numerics", or_empty(if_any(verdict.numerics, fields_of)), Essential},
      {"coverage", coverage_of(verdict), Essential},
      {"drift", drift_of(verdict), Needed},
      {"run", run_of(verdict), Needed},
      {"invariants", list(verdict.invariants, fields_of), Sparse},
      {"bisect", if_any(verdict.bisection, fields_of), Sparse},
      {"sweep", if_any(verdict.sweep, fields_of), Sparse},
      {"replies", if_any(verdict.replies, fields_of), Sparse},
      {"gate", if_any(verdict.gate, fields_of), Sparse},
      {"shard", if_any(verdict.shard, fields_of), Sparse},
      {"warnings", plain(verdict.warnings)},
      {"notes", plain(verdict.notes)},
      {"next", text_or_null(verdict.next)},
      {"sites", after_reading(list(verdict.sites, encoding::fields_of), check_sites), Needed},
      {"tokens", described(list(verdict.tokens, encoding::fields_of), tokens), Sparse},
  });
}

}  // namespace lockstep::reports::encoding
