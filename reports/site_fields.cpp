#include "reports/site_fields.hpp"

#include "reports/json.hpp"
#include "reports/levels.hpp"

namespace lockstep::reports::encoding {
namespace {

using enum Presence;

int layer_in_range(const Parsed& json) {
  constexpr int most_layers = 1 << 12;
  if (json < 0 || json >= most_layers) throw std::runtime_error("a layer is out of range");
  return json.get<int>();
}

void require_whole_levels(const SiteDetail& detail) {
  if (detail.bins == 0 || detail.bins > detail.levels.size() ||
      detail.levels.size() / detail.bins != std::max<size_t>(detail.heads, 1) ||
      detail.levels.size() % detail.bins != 0 ||
      detail.levels.find_first_not_of(level_digits) != std::string::npos) {
    throw std::runtime_error("a site's levels are damaged");
  }
}

Encoding fields_of(WorstValue& worst) {
  return object({
      {"sequence", plain(worst.sequence)},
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
      {"context", plain(picture.context)},
      {"expected", plain(picture.expected), Needed},
      {"actual", plain(picture.actual), Needed},
  });
}

Encoding fields_of(GroupResult& group) {
  const auto check = [&] {
    if (group.rows == 0 || group.wrong_rows > group.rows)
      throw std::runtime_error("a group's counts of rows are damaged");
  };
  return object({
      {"id", plain(group.id), Needed},
      {"rows", plain(group.rows), Needed},
      {"wrong_rows", after_reading(plain(group.wrong_rows), check), Needed},
      {"ratio", figure(group.ratio), Needed},
  });
}

Encoding fields_of(Breakdown& breakdown) {
  return object({
      {"by", plain(breakdown.by), Needed},
      {"groups", list(breakdown.groups, fields_of), Needed},
      {"left_out", plain(breakdown.left_out)},
  });
}

Encoding fields_of(SiteDetail& detail) {
  const char* sequences = "The sequence of each of the verdict's tokens, if the run has several.";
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
      {"breakdowns", list(detail.breakdowns, fields_of), Sparse},
      {"sequences", described(plain(detail.sequences), sequences), Sparse},
  });
}

}  // namespace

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

}  // namespace lockstep::reports::encoding
