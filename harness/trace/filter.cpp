#include "harness/trace/filter.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "base/text.hpp"
#include "model/config.hpp"

namespace lockstep {

std::set<int> parse_layers(std::string_view text) {
  std::set<int> layers;
  for (const std::string_view range : split(text, ", ")) {
    const auto [first, last] = parse_range(range, "layer");
    if (last >= most_layers) throw Error("layer {} is past the limit of {}", last, most_layers);
    for (size_t layer = first; layer <= last; ++layer) layers.insert(static_cast<int>(layer));
  }
  return layers;
}

SiteFilter::SiteFilter(std::string_view layers, std::string_view sites)
    : layers_(parse_layers(layers)) {
  for (const std::string_view name : split(sites, ", ")) {
    if (name == "all") {
      all_sites_ = true;
    } else {
      names_.emplace(name);
    }
  }
  if (all_sites_) names_.clear();
}

bool SiteFilter::chooses_a_layer_site() const {
  return names_.empty() || std::ranges::any_of(names_, &SiteName::is_in_layers);
}

void SiteFilter::require_layers_within(size_t layers) const {
  if (!layers_.empty() && static_cast<size_t>(*layers_.rbegin()) >= layers) {
    throw Error("--layers names layer {}, but the last is {}", *layers_.rbegin(), layers - 1);
  }
}

void SiteFilter::require_names_among(std::span<const Site> sites) const {
  std::vector<SiteName> others;
  for (const Site site : sites) others.push_back(site.name);
  for (const SiteName name : names_) {
    if (!name.is_built_in() && std::ranges::count(others, name) == 0)
      refuse_site_name(name.text(), others);
  }
}

bool SiteFilter::omits_attention_weights(size_t tokens) const {
  return tokens > attention_weights_limit && names_.empty() && !all_sites_;
}

bool SiteFilter::records_attention_weights(size_t tokens) const {
  return records({sites::attn_scores}, tokens) || records({sites::attn_probs}, tokens);
}

bool SiteFilter::records(Site site, size_t tokens) const {
  if (site.layout() == SiteLayout::Keys && omits_attention_weights(tokens)) return false;
  return chooses_name(site.name) && (site.layer == no_layer || chooses_layer(site.layer));
}

bool SiteFilter::judges(Site site) const {
  if (left_out_.contains(site)) return false;
  if (site.layer == no_layer && !layers_.empty()) return names_.contains(site.name);
  return chooses_name(site.name) && chooses_layer(site.layer);
}

bool SiteFilter::trusts(Site site) const {
  const bool between_layers = site.name == sites::embed || site.name == sites::layer_out;
  return judges(site) || (between_layers && !chooses_layer(site.layer));
}

}  // namespace lockstep
