#include "reports/verdict_fields.hpp"

#include <algorithm>
#include <map>

#include "reports/findings.hpp"
#include "reports/json.hpp"
#include "reports/levels.hpp"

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

template <typename Enum, size_t Count>
Encoding named(Enum& value, const std::array<const char*, Count>& names) {
  return {[&] { return Json(names.at(static_cast<size_t>(value))); },
          [&](const Parsed& json) {
            const auto found = std::ranges::find(names, json.get<std::string>());
            if (found == names.end())
              throw std::runtime_error(fmt::format("{} is not a known status", json.dump()));
            value = static_cast<Enum>(found - names.begin());
          },
          [&] {
            return Json{{"enum", names}};
          }};
}

int layer_in_range(const Parsed& json) {
  constexpr int most_layers = 1 << 12;
  if (json < 0 || json >= most_layers) throw std::runtime_error("a layer is out of range");
  return json.get<int>();
}

Encoding layer_of(Place& place) {
  Encoding layer = if_any(place.layer, plain<int>);
  layer.read = [&](const Parsed& json) { place.layer = layer_in_range(json); };
  return or_null(layer);
}

Encoding site_of(Place& place) { return plain(place.site); }

Encoding path_of(Place& place) {
  return {[&] { return Json(place.path()); },
          [&](const Parsed& json) {
            const auto path = json.get<std::string>();
            const size_t last = path.rfind('/');
            if (last != std::string::npos)
              place.layer = layer_in_range(std::stoi(path.substr(path.find('/') + 1)));
            place.site = path.substr(last + 1);
          },
          plain_schema<std::string>};
}

Encoding paths_with(const Verdict& verdict, SiteStatus status) {
  std::vector<std::string> paths;
  for (const SiteResult& site : verdict.sites) {
    if (site.status == status) paths.push_back(site.place.path());
  }
  return derived(paths);
}

Encoding number_or_text(Setting& setting) {
  return {[&] { return setting.is_number ? Json::parse(setting.text) : Json(setting.text); },
          [&](const Parsed& json) {
            setting = {json.is_number() ? json.dump() : json.get<std::string>(), json.is_number()};
          },
          [] {
            return Json{{"type", Json::array({"number", "string"})}};
          }};
}

Encoding first_and_last(Stretch& stretch) {
  return {[&] {
            return Json::array({stretch.first, stretch.last});
          },
          [&](const Parsed& json) {
            stretch = {json.at(0), json.at(1)};
          },
          plain_schema<std::vector<size_t>>};
}

// Null if they are too scattered to tell anything.
Encoding few_stretches(std::vector<Stretch>& stretches) {
  constexpr size_t most = 32;
  return or_null(
      when(!stretches.empty() && stretches.size() <= most, list(stretches, first_and_last)));
}

Encoding share_with_same_top(LogitDrift& drift) {
  return {[&] { return Json(drift.top_agreement()); },
          [&](const Parsed& json) {
            const double share = std::clamp(json.get<double>(), 0.0, 1.0);
            drift.same_top =
                static_cast<size_t>(std::round(share * static_cast<double>(drift.rows)));
          },
          plain_schema<double>};
}

Encoding id_of(Cause& cause) { return plain(cause.name); }
Encoding id_or_null(std::optional<Cause>& cause) { return nullable(cause, id_of); }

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

void require_whole_levels(const SiteDetail& detail) {
  if (detail.bins == 0 || detail.bins > detail.levels.size() ||
      detail.levels.size() / detail.bins != std::max<size_t>(detail.heads, 1) ||
      detail.levels.size() % detail.bins != 0 ||
      detail.levels.find_first_not_of(level_digits) != std::string::npos) {
    throw std::runtime_error("a site's levels are damaged");
  }
}

void require_shard_in_range(const Gate& gate) {
  constexpr size_t most_shards = 100'000;
  if (gate.shard == 0 || gate.shard > gate.shards || gate.shards > most_shards)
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

Encoding fields_of(FittedParameter& parameter) {
  return object({
      {"name", plain(parameter.name), Needed},
      {"value", number_or_text(parameter.found), Needed},
      {"model_value", nullable(parameter.own, number_or_text), Needed},
  });
}

Encoding fields_of(Cause& cause) {
  return object({
      {"summary", plain(cause.summary), Needed},
      {"parameter", nullable(cause.parameter, fields_of)},
      {"evidence", plain(cause.evidence), Needed},
      {"advice", plain(cause.advice), Needed},
  });
}

Encoding fields_of(Pattern& pattern) {
  return object({
      {"positions", few_stretches(pattern.positions)},
      {"columns", few_stretches(pattern.columns)},
      {"width", plain(pattern.width)},
      {"phase", one_of(text_or_null(pattern.phase), {"prefill", "decode", "cached", nullptr})},
      {"values", one_of(text_or_null(pattern.values), {"zero", "nan", "inf", nullptr})},
      {"factor", nullable(pattern.factor)},
      {"sequences", plain(pattern.sequences)},
  });
}

Encoding fields_of(FoldedFault& fault) {
  return object({
      {"cause", derived(fault.first ? fault.first->cause : std::nullopt, id_or_null)},
      {"sites", list(fault.places, path_of)},
  });
}

Encoding fields_of(WorstValue& worst) {
  return object({
      {"position", plain(worst.position), Needed},
      {"head", plain(worst.head), Needed},
      {"column", plain(worst.column), Needed},
      {"expected", number_or_name(worst.expected), Needed},
      {"actual", number_or_name(worst.actual), Needed},
      {"ratio", figure(worst.ratio), Needed},
  });
}

Encoding fields_of(AttentionPicture& picture) {
  return object({
      {"head", plain(picture.head), Needed},
      {"rows", plain(picture.rows), Needed},
      {"keys", plain(picture.keys), Needed},
      {"expected", plain(picture.expected), Needed},
      {"actual", plain(picture.actual), Needed},
  });
}

Encoding fields_of(SiteDetail& detail) {
  const char* levels =
      "By head and stretch of rows: 0 if not judged, else 16 + ceil(4 log10 ratio).";
  const char* pictures =
      "Levels by row and key: 62 times the root of a probability, or 63 for NaN.";
  const auto check = [&] { require_whole_levels(detail); };
  return object({
      {"heads", plain(detail.heads), Needed},
      {"bins", plain(detail.bins), Needed},
      {"levels", described(after_reading(plain(detail.levels), check), levels), Needed},
      {"worst", list(detail.worst, fields_of), Needed},
      {"attention", described(list(detail.pictures, fields_of), pictures), Needed},
  });
}

Encoding fields_of(SiteResult& site) {
  const char* detail = "What the HTML report draws for a site. A level is one base64 digit.";
  return object({
      {"layer", layer_of(site.place), Essential},
      {"site", site_of(site.place), Essential},
      {"status", named(site.status, status_names), Essential},
      {"ratio", or_null(when(site.is_recorded(), figure(site.ratio))), Promised},
      {"sensitivity", nullable(site.sensitivity)},
      {"detail", described(if_any(site.detail, fields_of), detail), Sparse},
  });
}

Encoding fields_of(TokenLabel& label) {
  return object({
      {"position", plain(label.position), Needed},
      {"id", plain(label.id), Needed},
      {"text", nullable(label.text)},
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
      {"source", one_of(plain(numerics.source), {"flags", "trace", "inferred"}), Needed},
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
      {"shards", after_reading(plain(gate.shards), [&] { require_shard_in_range(gate); }), Needed},
      {"updates", plain(gate.updates), Needed},
      {"cases", list(gate.cases, fields_of), Needed},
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

Encoding fields_of(Finding& finding) {
  // For a verdict without "head_count".
  const auto guess_count = [&] {
    finding.head_count = finding.heads.empty() ? 0 : finding.heads.back() + 1;
  };
  return object({
      {"layer", layer_of(finding.place), Essential},
      {"site", site_of(finding.place), Essential},
      {"heads", after_reading(plain(finding.heads), guess_count), Promised},
      {"module", nullable(finding.module)},
      {"tensor", nullable(finding.tensor)},
      {"rank", nullable(finding.rank)},
      {"partial", plain(finding.is_partial_sum)},
      {"experts", plain(finding.experts)},
      {"choice", plain(finding.is_choice)},
      {"sequence", plain(finding.sequence), Promised},
      {"position", plain(finding.position), Promised},
      {"step", plain(finding.step), Promised},
      {"method", plain(finding.method), Promised},
      {"after_site", nullable(finding.after, site_of), Essential},
      {"after_layer", rest_of(finding.after, layer_of), Needed},
      {"ratio", with_keyword(figure(finding.ratio), "exclusiveMinimum", 1), Promised},
      {"cause", id_or_null(finding.cause), Essential},
      {"candidates", plain(finding.candidates), Promised},
      {"diagnosis", rest_of(finding.cause, fields_of), Needed},
      {"pattern", nullable(finding.pattern, fields_of)},
      {"pooled", plain(finding.is_pooled)},
      {"token", plain(finding.token)},
      {"token_text", nullable(finding.token_text)},
      {"head", or_null(when(finding.head_count > 0, plain(finding.head)))},
      {"head_count", plain(finding.head_count)},
      {"column", plain(finding.column)},
      {"expected", number_or_name(finding.expected), Needed},
      {"actual", number_or_name(finding.actual), Needed},
      {"limit", figure(finding.limit)},
      {"noise", nullable(finding.noise, figure)},
      {"wrong_rows", plain(finding.wrong_rows)},
      {"rows", plain(finding.rows)},
  });
}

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
      {"gate", if_any(verdict.gate, fields_of), Sparse},
      {"warnings", plain(verdict.warnings)},
      {"notes", plain(verdict.notes)},
      {"sites", after_reading(list(verdict.sites, fields_of), check_sites), Needed},
      {"tokens", described(list(verdict.tokens, fields_of), tokens), Sparse},
  });
}

}  // namespace lockstep::reports::encoding
