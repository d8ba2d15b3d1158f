#include "reports/site_map.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <set>

#include "reports/findings.hpp"
#include "reports/wording.hpp"

namespace lockstep::reports {
namespace {

constexpr int most_spaced_layers = 32;

struct Mark {
  std::string_view symbol;
  std::string_view meaning;
};

constexpr auto marks = std::to_array<Mark>({{".", "agrees"},
                                            {"X", "diverges"},
                                            {"n", "inherits NaN or infinity"},
                                            {"?", "too noisy to judge"},
                                            {"-", "missing"},
                                            {"-", "missing"}});

const Mark& mark_of(SiteStatus status) { return marks.at(static_cast<size_t>(status)); }

std::string painted(SiteStatus status, const Palette& palette) {
  const std::string_view symbol = mark_of(status).symbol;
  if (status == SiteStatus::Agrees) return std::string(symbol);
  return status == SiteStatus::Diverges ? palette.bad(symbol) : palette.doubtful(symbol);
}

std::string ruler(int layers, size_t cell, size_t label_width) {
  std::string line = fmt::format("  {:<{}}", "layer", label_width);
  const size_t origin = line.size();
  for (int layer = 0; layer < layers; layer += layers <= 10 ? 1 : 5) {
    line.resize(origin + static_cast<size_t>(layer) * cell, ' ');
    line += std::to_string(layer);
  }
  line.resize(std::max(line.size(), origin + static_cast<size_t>(layers) * cell), ' ');
  return line + " sees\n";
}

}  // namespace

std::string render_site_map(const std::vector<SiteResult>& sites, const Palette& palette) {
  std::vector<const SiteResult*> shown;
  std::vector<Place> places;
  size_t label_width = 17;
  std::set<SiteStatus> statuses;
  int layers = 0;
  for (const SiteResult& site : sites) {
    if (site.status == SiteStatus::Omitted) continue;
    shown.push_back(&site);
    places.push_back(site.place);
    label_width = std::max(label_width, site.place.site.size() + 1);
    statuses.insert(site.status);
    layers = std::max(layers, site.place.layer.value_or(-1) + 1);
  }

  const size_t cell = layers <= most_spaced_layers ? 2 : 1;
  std::string map = layers > 0 ? ruler(layers, cell, label_width) : "";
  for (const std::vector<size_t>& line : group_by_site(places)) {
    std::vector<const SiteResult*> results(line.size());
    std::ranges::transform(line, results.begin(), [&](size_t index) { return shown[index]; });
    map += fmt::format("  {:<{}}", printable(results.front()->place.site), label_width);
    size_t column = 0;
    for (const SiteResult* site : results) {
      const size_t target = static_cast<size_t>(site->place.layer.value_or(0)) * cell;
      if (target < column) continue;  // a stored verdict may list a site twice
      map += std::string(target - column, ' ') + painted(site->status, palette);
      column = target + 1;
    }
    double dullest = 0;
    for (const SiteResult* site : results)
      dullest = std::max(dullest, site->sensitivity.value_or(0));
    if (dullest > 0) {
      const size_t end = static_cast<size_t>(std::max(layers, 1)) * cell;
      map += fmt::format("{:{}} {:.0e}", "", end - column, dullest);
    }
    map += "\n";
  }
  map += std::string(label_width - 1, ' ');
  for (const SiteStatus status : statuses) {
    map += fmt::format("   {} {}", painted(status, palette), mark_of(status).meaning);
  }
  return fmt::format("{}\n{:{}}   sees: the smallest relative error that would have failed\n", map,
                     "", label_width - 1);
}

}  // namespace lockstep::reports
