#include "reports/json.hpp"

#include <array>
#include <cmath>

#include "reports/findings.hpp"
#include "reports/ordered_json.hpp"

namespace lockstep::reports {
namespace {

template <typename Value>
Json or_null(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

// The library would write these as null, which reads as "no value".
Json value_or_name(double value) {
  if (std::isnan(value)) return "nan";
  if (std::isinf(value)) return value > 0 ? "inf" : "-inf";
  return value;
}

Json text_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json json_of(const Setting& setting) {
  return setting.is_number ? Json::parse(setting.text) : Json(setting.text);
}

Json json_of(const Cause& cause) {
  Json parameter;
  if (const auto& fitted = cause.parameter) {
    parameter = {{"name", fitted->name},
                 {"value", json_of(fitted->found)},
                 {"model_value", fitted->own ? json_of(*fitted->own) : Json()}};
  }
  return {{"summary", cause.summary},
          {"parameter", parameter},
          {"evidence", cause.evidence},
          {"advice", cause.advice}};
}

// Null if they are too scattered to tell anything.
Json json_of(const std::vector<Stretch>& stretches) {
  constexpr size_t most = 32;
  Json pairs;
  for (size_t i = 0; i < stretches.size() && stretches.size() <= most; ++i)
    pairs.push_back({stretches[i].first, stretches[i].last});
  return pairs;
}

Json json_of(const Pattern& pattern) {
  return {{"positions", json_of(pattern.positions)},
          {"columns", json_of(pattern.columns)},
          {"width", pattern.width},
          {"phase", text_or_null(pattern.phase)},
          {"values", text_or_null(pattern.values)},
          {"factor", or_null(pattern.factor)}};
}

Json json_of(const Finding& finding) {
  return {{"layer", or_null(finding.place.layer)},
          {"site", finding.place.site},
          {"heads", finding.heads},
          {"sequence", finding.sequence},
          {"position", finding.position},
          {"step", finding.step},
          {"method", finding.method},
          {"after_site", finding.after ? Json(finding.after->site) : Json()},
          {"after_layer", finding.after ? or_null(finding.after->layer) : Json()},
          {"ratio", bounded(finding.ratio)},
          {"cause", finding.cause ? Json(finding.cause->name) : Json()},
          {"candidates", finding.candidates},
          {"diagnosis", finding.cause ? json_of(*finding.cause) : Json()},
          {"pattern", finding.pattern ? json_of(*finding.pattern) : Json()},
          {"pooled", finding.is_pooled},
          {"token", finding.token},
          {"token_text", or_null(finding.token_text)},
          {"head", finding.head_count > 0 ? Json(finding.head) : Json()},
          {"head_count", finding.head_count},
          {"column", finding.column},
          {"expected", value_or_name(finding.expected)},
          {"actual", value_or_name(finding.actual)},
          {"limit", bounded(finding.limit)},
          {"noise", finding.noise ? Json(bounded(*finding.noise)) : Json()},
          {"wrong_rows", finding.wrong_rows},
          {"rows", finding.rows}};
}

Json json_of(const SiteDetail& detail) {
  Json worst = Json::array();
  for (const WorstValue& value : detail.worst) {
    worst.push_back({{"position", value.position},
                     {"head", value.head},
                     {"column", value.column},
                     {"expected", value_or_name(value.expected)},
                     {"actual", value_or_name(value.actual)},
                     {"ratio", bounded(value.ratio)}});
  }
  Json pictures = Json::array();
  for (const auto& [head, rows, keys, expected, actual] : detail.pictures)
    pictures.push_back({{"head", head},
                        {"rows", rows},
                        {"keys", keys},
                        {"expected", expected},
                        {"actual", actual}});
  return {{"heads", detail.heads},
          {"bins", detail.bins},
          {"levels", detail.levels},
          {"worst", worst},
          {"attention", pictures}};
}

Json json_of(const SiteResult& site) {
  Json json = {{"layer", or_null(site.place.layer)},
               {"site", site.place.site},
               {"status", status_names.at(static_cast<size_t>(site.status))},
               {"ratio", site.is_recorded() ? Json(bounded(site.ratio)) : Json()},
               {"sensitivity", or_null(site.sensitivity)}};
  if (site.detail) json["detail"] = json_of(*site.detail);
  return json;
}

Json json_of(const TokenLabel& label) {
  return {{"position", label.position}, {"id", label.id}, {"text", or_null(label.text)}};
}

Json paths_of(const std::vector<Place>& places) {
  Json paths = Json::array();
  for (const Place& place : places) paths.push_back(place.path());
  return paths;
}

Json json_of(const Bisection& bisection) {
  Json blame;
  if (const auto& tested = bisection.blame) {
    blame = {{"replaced", paths_of(tested->replaced)},
             {"showed", tested->showed},
             {"recovers", tested->recovers},
             {"drift_before", bounded(tested->drift_before)},
             {"drift_after", bounded(tested->drift_after)}};
  }
  return {{"original_rows", bisection.original_rows},
          {"trials", bisection.trials},
          {"tokens", bisection.tokens},
          {"steps", bisection.steps},
          {"blame", blame}};
}

Json json_of(const Sweep& sweep) {
  Json failures = Json::array();
  for (const auto& [model, rows, context] : sweep.failures)
    failures.push_back({{"model", model}, {"rows", rows}, {"context", context}});
  return {{"models", sweep.models},
          {"sizes", sweep.sizes},
          {"runs", sweep.runs},
          {"rows", sweep.rows},
          {"failures", failures}};
}

Json json_of(const Verdict& verdict);

Json json_of(const GateCase& one) {
  return {{"name", one.name},
          {"skipped", one.is_skipped},
          {"may_be_skipped", one.may_be_skipped},
          {"result", json_of(one.verdict)}};
}

Json json_of(const FoldedFault& fault) {
  return {{"cause", fault.first->cause ? Json(fault.first->cause->name) : Json()},
          {"sites", paths_of(fault.places)}};
}

Json json_of(const LayerDrift& drift) {
  return {{"layer", drift.layer}, {"relative", bounded(drift.relative)}};
}

Json json_of(const LogitDrift& drift) {
  return {{"rows", drift.rows},
          {"top1_agreement", drift.top_agreement()},
          {"relative", bounded(drift.relative)},
          {"max_abs", bounded(drift.largest_difference)},
          {"kl_mean", bounded(drift.mean_kl)},
          {"kl_max", bounded(drift.largest_kl)}};
}

Json json_of(const NumericsUsed& numerics) {
  return {{"precision", numerics.precision}, {"kv", numerics.kv},
          {"attention", numerics.attention}, {"profile", text_or_null(numerics.profile)},
          {"source", numerics.source},       {"declared", numerics.declared}};
}

Json json_of(const Invariant& invariant) {
  return {{"name", invariant.name},
          {"claim", invariant.claim},
          {"method", invariant.method},
          {"holds", !invariant.first},
          {"first", invariant.first ? json_of(*invariant.first) : Json()}};
}

template <typename Item>
Json json_of_each(const std::vector<Item>& items) {
  Json list = Json::array();
  for (const Item& item : items) list.push_back(json_of(item));
  return list;
}

Json paths_with(const Verdict& verdict, SiteStatus status) {
  Json paths = Json::array();
  for (const SiteResult& site : verdict.sites) {
    if (site.status == status) paths.push_back(site.place.path());
  }
  return paths;
}

Json json_of(const Verdict& verdict) {
  Json json = {{"schema", 1}, {"verdict", outcome_names.at(static_cast<size_t>(verdict.outcome))}};
  if (verdict.outcome == Outcome::Error) json["error"] = {{"message", verdict.error}};
  json["first"] = verdict.findings.empty() ? Json() : json_of(verdict.findings.front());
  json["findings"] = json_of_each(verdict.findings);
  json["faults"] = json_of_each(fold(verdict));
  json["method"] = text_or_null(verdict.method);
  json["numerics"] = verdict.numerics ? json_of(*verdict.numerics) : Json::object();
  json["coverage"] = {{"judged", verdict.judged()},
                      {"rows", or_null(verdict.judged_rows)},
                      {"missing", paths_with(verdict, SiteStatus::Missing)},
                      {"unjudged", paths_with(verdict, SiteStatus::Unjudged)},
                      {"omitted", paths_with(verdict, SiteStatus::Omitted)},
                      {"reaches_logits", verdict.reaches_logits}};
  json["drift"] = {{"logits", verdict.logit_drift ? json_of(*verdict.logit_drift) : Json()},
                   {"layers", json_of_each(verdict.layer_drift)}};
  json["run"] = {{"model", text_or_null(verdict.model)},
                 {"candidate", text_or_null(verdict.candidate)},
                 {"injected", verdict.injected},
                 {"rows", verdict.rows},
                 {"steps", verdict.steps},
                 {"products", text_or_null(verdict.products)}};
  if (!verdict.invariants.empty()) json["invariants"] = json_of_each(verdict.invariants);
  if (verdict.bisection) json["bisect"] = json_of(*verdict.bisection);
  if (verdict.sweep) json["sweep"] = json_of(*verdict.sweep);
  if (const auto& gate = verdict.gate) {
    json["gate"] = {{"manifest", text_or_null(gate->manifest)},
                    {"manifest_id", text_or_null(gate->manifest_id)},
                    {"shard", gate->shard},
                    {"shards", gate->shards},
                    {"updates", gate->updates},
                    {"cases", json_of_each(gate->cases)}};
  }
  json["warnings"] = verdict.warnings;
  json["notes"] = verdict.notes;
  json["sites"] = json_of_each(verdict.sites);
  if (!verdict.tokens.empty()) json["tokens"] = json_of_each(verdict.tokens);
  return json;
}

// A token may be half of a UTF-8 character.
std::string dump(const Verdict& verdict, int indent) {
  return json_of(verdict).dump(indent, ' ', true, Json::error_handler_t::replace);
}

// Only the first sites that diverge keep their pictures, which `report` can then draw.
void trim(Verdict& verdict, size_t kept) {
  bool has_details = false;
  for (SiteResult& site : verdict.sites) {
    if (site.status != SiteStatus::Diverges || kept == 0) site.detail.reset();
    kept -= site.detail ? 1 : 0;
    has_details = has_details || site.detail;
  }
  if (!has_details) verdict.tokens.clear();
}

}  // namespace

std::string render_json(const Verdict& verdict) {
  constexpr size_t most_details = 8;
  Verdict trimmed = verdict;
  trim(trimmed, trimmed.gate ? 0 : most_details);
  for (size_t i = 0; trimmed.gate && i < trimmed.gate->cases.size(); ++i)
    trim(trimmed.gate->cases[i].verdict, most_details);
  return dump(trimmed, 1) + "\n";
}

std::string render_compact_json(const Verdict& verdict) { return dump(verdict, -1); }

}  // namespace lockstep::reports
