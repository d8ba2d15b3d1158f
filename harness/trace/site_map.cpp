#include "harness/trace/site_map.hpp"

#include <set>

#include "base/json_file.hpp"
#include "harness/trace/ranks.hpp"

namespace lockstep {
namespace {

constexpr size_t map_format_version = 1;

class MappedTrace final : public Trace {
 public:
  MappedTrace(std::unique_ptr<Trace> trace, SiteMap map, const KnownSites& of_model)
      : Trace(*trace), inner_(std::move(trace)) {
    loose.clear();
    std::map<std::string_view, const LooseTensor*> by_name;
    for (const LooseTensor& tensor : inner_->loose) by_name[tensor.name] = &tensor;
    std::set<std::string_view> used;
    Shares shares = Shares::parse(info.shares);
    for (const auto& [site, source] : map.sources) {
      const auto shape = of_model.shapes.find(site);
      if (shape == of_model.shapes.end() && of_model.ignores_others) continue;
      if (shape == of_model.shapes.end()) throw Error("this model has no '{}'", site.path());
      if (!by_name.contains(source.tensor))
        throw Error("the dump has no tensor '{}' for '{}'", source.tensor, site.path());
      add(site, shape->second, *by_name[source.tensor], source.column);
      used.insert(source.tensor);
      add_shares(shares, site, *by_name[source.tensor], source.column.value_or(0));
    }
    if (shares.ranks > 0) info.shares = shares.to_json();
    const std::vector<std::string> listed = std::exchange(map.unpaired, {});
    for (const LooseTensor& tensor : inner_->loose) {
      if (used.contains(tensor.name)) continue;
      map.unpaired.push_back(tensor.name);
      if (!listed.empty() && std::ranges::count(listed, tensor.name) == 0)
        passed_over.push_back(fmt::format("{}, which is newer than the map", tensor.name));
    }
    find_rival_logits(map);
    std::vector<Site> order = of_model.order;
    std::erase_if(order, [&](Site site) { return !sites.contains(site); });
    info.sites = declaration_of(order);
    info.map = map.to_json(false);
  }

  Matrix read(Site site, RowRange rows) const override {
    const auto part = parts_.find(site);
    if (part == parts_.end()) return inner_->read(site, rows);
    const auto [tensor, column] = part->second;
    const Matrix values = tensor->read(rows);
    return column ? values.columns({*column, *column + sites.at(site).shape.cols()}) : values;
  }

 private:
  void add_shares(Shares& shares, Site site, const LooseTensor& tensor, size_t column) const {
    const RowRange own{column, column + sites.at(site).shape.cols()};
    size_t end = 0;
    for (size_t rank = 0; rank < tensor.columns_by_rank.size(); ++rank) {
      const size_t begin = std::max(end, own.begin);
      end += tensor.columns_by_rank[rank];
      if (begin < std::min(end, own.end))
        shares.by_site[site].push_back({rank, {begin - column, std::min(end, own.end) - column}});
    }
  }

  // An op after the tensor that is paired with the logits would go unseen.
  void find_rival_logits(SiteMap& map) const {
    const Site site{sites::logits};
    const auto paired = parts_.find(site);
    if (paired == parts_.end()) return;
    const LooseTensor& logits = *paired->second.first;
    const auto is_a_copy = [&](const LooseTensor& other) {
      const RowSet& rows = other.stored.rows;
      const auto is_equal = [&](RowRange part) {
        return other.read(part).values == logits.read(part).values;
      };
      return !rows.empty() && logits.stored.rows.contains(rows) &&
             std::ranges::all_of(rows.parts(other.widest_row), is_equal);
    };
    map.rival_logits.clear();
    for (const LooseTensor& other : inner_->loose) {
      const bool comes_before = inner_->is_loose_in_order && &other <= &logits;
      if (!comes_before && other.widest_row == logits.widest_row &&
          std::ranges::count(map.unpaired, other.name) > 0 && !is_a_copy(other))
        map.rival_logits.push_back(other.name);
    }
  }

  void add(Site site, RowShape shape, const LooseTensor& tensor, std::optional<size_t> column) {
    const size_t cols = tensor.stored.shape.cols();
    const bool may_be_wider = site.layout() == SiteLayout::Keys || site.name == sites::logits;
    if (column ? *column > cols || shape.cols() > cols - *column
               : cols != shape.cols() && !may_be_wider) {
      throw Error("tensor '{}' has rows of {}, which do not hold the {} of '{}'", tensor.name, cols,
                  shape.cols(), site.path());
    }
    if (!column && site.name == sites::logits) shape = {0, cols};
    if (!column && site.layout() == SiteLayout::Keys) shape = tensor.stored.shape;
    if (!sites.try_emplace(site, StoredSite{shape, tensor.stored.rows}).second)
      throw Error("the dump holds '{}' under that name too", site.path());
    parts_[site] = {&tensor, column};
  }

  std::unique_ptr<Trace> inner_;
  std::map<Site, std::pair<const LooseTensor*, std::optional<size_t>>> parts_;
};

}  // namespace

std::string SiteMap::Source::text() const {
  return column ? fmt::format("{}, from column {}", tensor, *column) : tensor;
}

SiteMap SiteMap::parse(std::string_view text) {
  const Json json = parse_json_object(text);
  if (!has_field(json, "format") || json["format"] != "lockstep-map")
    throw Error("this is no map; `check --save-map` writes one");
  if (const auto version = field<size_t>(json, "version"); version != map_format_version) {
    throw Error("format version {} is not supported; this release reads {}", version,
                map_format_version);
  }
  SiteMap map{{},
              field(json, "unpaired", std::vector<std::string>()),
              field(json, "rival_logits", std::vector<std::string>())};
  for (const auto& [path, entry] : field<std::map<std::string, Json>>(json, "sites")) {
    map.sources[parse_open_site(path)] = concerning(path, [&entry = entry] {
      if (entry.is_string()) return Source{entry.get<std::string>()};
      return Source{field<std::string>(entry, "tensor"), field<size_t>(entry, "column")};
    });
  }
  return map;
}

std::string SiteMap::to_json(bool is_indented) const {
  Json sites = Json::object();
  for (const auto& [site, source] : sources) {
    sites[site.path()] = source.column ? Json{{"tensor", source.tensor}, {"column", *source.column}}
                                       : Json(source.tensor);
  }
  Json json = {{"format", "lockstep-map"},
               {"version", map_format_version},
               {"sites", sites},
               {"unpaired", unpaired}};
  if (!rival_logits.empty()) json["rival_logits"] = rival_logits;
  return json.dump(is_indented ? 1 : -1, ' ', false, Json::error_handler_t::replace);
}

std::unique_ptr<Trace> apply_map(std::unique_ptr<Trace> trace, SiteMap map,
                                 const KnownSites& of_model) {
  return std::make_unique<MappedTrace>(std::move(trace), std::move(map), of_model);
}

}  // namespace lockstep
