#include "model/site.hpp"

#include <algorithm>
#include <climits>
#include <mutex>
#include <set>
#include <tuple>
#include <vector>

#include "base/named.hpp"
#include "base/text.hpp"

namespace lockstep {

SiteName::SiteName(std::string_view text) {
  if (const SiteInfo* built_in = find_named(site_table, text)) {
    *this = built_in->kind;
    return;
  }
  static std::mutex adding;
  static std::set<std::string> kept;
  const std::lock_guard lock(adding);
  text_ = *kept.emplace(text).first;
}

std::string Site::path() const {
  return layer == no_layer ? std::string(name.text())
                           : fmt::format("layers/{}/{}", layer, name.text());
}

std::strong_ordering Site::operator<=>(const Site& other) const {
  const auto key = [](const Site& site) {
    return std::tuple(site.name.follows_layers() ? INT_MAX : site.layer, site.name);
  };
  return key(*this) <=> key(other);
}

void refuse_site_name(std::string_view name, std::span<const SiteName> others) {
  std::vector<SiteName> all(others.begin(), others.end());
  for (const SiteInfo& site : site_table) all.emplace_back(site.kind);
  const SiteName nearest =
      std::ranges::min(all, {}, [&](SiteName one) { return edit_distance(name, one.text()); });
  throw Error("unknown site '{}'; did you mean '{}'?", name, nearest.text());
}

SiteKind parse_site_kind(std::string_view name) {
  if (const SiteInfo* site = find_named(site_table, name)) return site->kind;
  refuse_site_name(name);
}

Site parse_open_site(std::string_view text) {
  constexpr size_t longest = 200;
  constexpr std::array taken = {"layers", "events", "rows", "drift", "steps", "sequences"};
  const std::vector<std::string_view> parts = split(text, "/.:");
  const size_t at = parts.size() > 2 && parts[0] == "layers" ? 1 : 0;
  const bool has_layer =
      parts.size() > at + 1 && parts[at].find_first_not_of("0123456789") == std::string_view::npos;
  const std::string_view name =
      parts.empty()
          ? ""
          : text.substr(static_cast<size_t>(parts[has_layer ? at + 1 : 0].data() - text.data()));
  const bool is_plain = std::ranges::all_of(name, [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '_' || letter == '.' || letter == '-';
  });
  if (name.empty() || name.size() > longest || !is_plain ||
      find_named(site_table, name) != nullptr ||
      (!has_layer && std::ranges::count(taken, name) > 0))
    return parse_site(text);
  return {SiteName(name), has_layer ? static_cast<int>(parse_count(parts[at], "layer")) : no_layer};
}

Site parse_site(std::string_view text) {
  std::vector<std::string_view> parts = split(text, "/.:");
  if (parts.size() == 3 && parts[0] == "layers") parts.erase(parts.begin());
  if (parts.empty() || parts.size() > 2) {
    throw Error("'{}' is not a site; write logits or layers/3/q_rope", text);
  }
  Site site{parse_site_kind(parts.back())};
  if (parts.size() == 2) site.layer = static_cast<int>(parse_count(parts[0], "layer"));
  if (site.name.is_in_layers() && site.layer == no_layer) {
    throw Error("site '{0}' needs a layer, as in layers/0/{0}", site.name.text());
  }
  if (!site.name.is_in_layers() && site.layer != no_layer) {
    throw Error("site '{}' is outside the layers", site.name.text());
  }
  return site;
}

}  // namespace lockstep
