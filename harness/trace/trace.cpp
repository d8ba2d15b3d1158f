#include "harness/trace/trace.hpp"

#include <set>

#include "base/json_file.hpp"

namespace lockstep {
namespace {

RowSet rows_of_steps(const Timeline& timeline, const std::string& list, const char* attribute) {
  const auto steps = concerning(fmt::format("'{}'", attribute), [&] {
    return field<std::set<int32_t>>(parse_as_field("steps", list), "steps");
  });
  return RowSet::where(timeline.size(),
                       [&](size_t row) { return steps.contains(timeline[row].step); });
}

}  // namespace

void require_format_version(int version) {
  if (version != trace_format_version) {
    throw Error("format version {} is not supported; this release reads {}", version,
                trace_format_version);
  }
}

const Timeline& Trace::timeline_of(const std::string& stream) const {
  if (stream.empty()) return timeline;
  const auto found = other_streams.find(stream);
  if (found == other_streams.end()) throw Error("trace '{}' has no stream '{}'", name, stream);
  return found->second;
}

std::vector<Site> Trace::sites_in_order() const {
  std::vector<Site> order;
  std::set<Site> listed;
  const auto add = [&](Site site) {
    if (sites.contains(site) && listed.insert(site).second) order.push_back(site);
  };
  for (const std::string_view path : split(info.sites, " ")) add(parse_open_site(path));
  for (const auto& [site, stored] : sites) add(site);
  return order;
}

RowSet Trace::embedded_rows() const {
  if (info.inputs != "embeddings") return {};
  if (!info.embedded_steps.empty())
    return rows_of_steps(timeline, info.embedded_steps, "embedded_steps");
  // An id that the engine chose and then fed to itself is no mere placeholder.
  std::map<size_t, Token> chosen;
  for (const Sample& sample : samples) chosen[sample.row] = sample.token;
  return RowSet::where(timeline.size(), [&](size_t row) {
    const auto choice = chosen.find(timeline.previous(row).value_or(SIZE_MAX));
    return choice == chosen.end() || choice->second != timeline[row].token;
  });
}

RowSet Trace::unrecorded_rows() const {
  if (info.unrecorded_steps.empty()) return {};
  return rows_of_steps(timeline, info.unrecorded_steps, "unrecorded_steps");
}

void Trace::add_storage_of(const Trace& other, const std::string& folder) {
  const auto within = [&](const std::string& file) { return folder + "/" + file; };
  for (const auto& [own, file, checksum] : other.parts)
    parts.push_back({within(own), file, checksum});
  gaps.insert(gaps.end(), other.gaps.begin(), other.gaps.end());
  std::ranges::transform(other.altered, std::back_inserter(altered), within);
  std::ranges::transform(other.passed_over, std::back_inserter(passed_over), within);
}

bool KnownSites::has(std::string_view text) const {
  try {
    return aliases.contains(text) || shapes.contains(parse_open_site(text));
  } catch (const Error&) {
    return false;
  }
}

Site KnownSites::parse(std::string_view text) const {
  if (const auto alias = aliases.find(text); alias != aliases.end()) return alias->second;
  const Site site = parse_open_site(text);
  if (site.name.is_built_in() || shapes.contains(site) || std::ranges::count(order, site) > 0)
    return site;
  std::set<SiteName> others;
  for (const Site one : order) {
    if (!one.name.is_built_in()) others.insert(one.name);
  }
  if (others.contains(site.name)) throw Error("this model has no '{}'", site.path());
  refuse_site_name(site.name.text(), std::vector(others.begin(), others.end()));
}

void KnownSites::add_declared(std::string_view sites) {
  for (const std::string_view path : split(sites, " ")) {
    const Site site = concerning("'sites'", [&] { return parse_open_site(path); });
    if (!shapes.contains(site)) order.push_back(site);
  }
}

KnownSites sites_of(const Trace& trace) {
  KnownSites known{{}, trace.sites_in_order(), {}};
  for (const auto& [site, stored] : trace.sites) known.shapes[site] = stored.shape;
  return known;
}

std::string declaration_of(std::span<const Site> order) {
  if (std::ranges::all_of(order, [](Site site) { return site.name.is_built_in(); })) return "";
  std::string text;
  for (const Site site : order) text += (text.empty() ? "" : " ") + site.path();
  return text;
}

}  // namespace lockstep
