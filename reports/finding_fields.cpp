#include "reports/finding_fields.hpp"

#include "reports/site_fields.hpp"

namespace lockstep::reports::encoding {
namespace {

using enum Presence;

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

Encoding fields_of(FittedParameter& parameter) {
  return object({
      {"name", plain(parameter.name), Needed},
      {"value", number_or_text(parameter.found), Needed},
      {"model_value", nullable(parameter.own, number_or_text), Needed},
  });
}

Encoding fields_of(KeyRun& run) {
  const auto check = [&] {
    if (run.last < run.first) throw std::runtime_error("a run of keys ends before it starts");
  };
  return object({
      {"sequence", plain(run.sequence), Needed},
      {"first", plain(run.first), Needed},
      {"last", after_reading(plain(run.last), check), Needed},
      {"layer", nullable(run.layer)},
      {"zeroed", plain(run.is_zeroed)},
  });
}

Encoding fields_of(KeysOfRow& row) {
  return object({
      {"sequence", plain(row.sequence), Needed},
      {"position", plain(row.position), Needed},
      {"meant", list(row.meant, fields_of), Needed},
      {"read", list(row.read, fields_of), Needed},
  });
}

Encoding fields_of(Cause& cause) {
  const char* keys =
      "For wrong-keys: the keys that some rows should attend to, and those they did.";
  return object({
      {"summary", plain(cause.summary), Needed},
      {"parameter", nullable(cause.parameter, fields_of)},
      {"evidence", plain(cause.evidence), Needed},
      {"advice", plain(cause.advice), Needed},
      {"keys", described(list(cause.keys, fields_of), keys), Sparse},
  });
}

Encoding fields_of(AxisPattern& axis) {
  return object({
      {"size", plain(axis.size), Needed},
      {"count", plain(axis.count), Needed},
      {"range", first_and_last(axis.range), Needed},
      {"period", plain(axis.period)},
      {"run", plain(axis.run)},
      {"stretches", few_stretches(axis.stretches)},
  });
}

Encoding fields_of(Pattern& pattern) {
  const char* axes = "Of a tensor whose rows are no tokens: the wrong places on each of its axes.";
  return object({
      {"positions", few_stretches(pattern.positions)},
      {"columns", few_stretches(pattern.columns)},
      {"width", plain(pattern.width)},
      {"phase", one_of(text_or_null(pattern.phase), {"prefill", "decode", "cached", nullptr})},
      {"values", one_of(text_or_null(pattern.values), {"zero", "nan", "inf", nullptr})},
      {"factor", nullable(pattern.factor)},
      {"sequences", plain(pattern.sequences)},
      {"axes", described(list(pattern.axes, fields_of), axes), Sparse},
  });
}

Encoding id_of(Cause& cause) { return plain(cause.name); }

}  // namespace

Encoding id_or_null(std::optional<Cause>& cause) { return nullable(cause, id_of); }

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
      {"index", nullable(finding.index), Sparse},
      {"axes", plain(finding.axes), Sparse},
      {"levels", text_or_null(finding.levels), Sparse},
      {"expected", number_or_name(finding.expected), Needed},
      {"actual", number_or_name(finding.actual), Needed},
      {"limit", figure(finding.limit)},
      {"noise", nullable(finding.noise, figure)},
      {"wrong_rows", plain(finding.wrong_rows)},
      {"rows", plain(finding.rows)},
  });
}

}  // namespace lockstep::reports::encoding
