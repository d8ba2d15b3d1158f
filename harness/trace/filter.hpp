#pragma once

#include <set>
#include <string_view>

#include "model/site.hpp"

namespace lockstep {

// Past this many tokens, scores and probabilities are recorded only if they are asked for.
inline constexpr size_t attention_weights_limit = 256;

// From "0-3,7".
std::set<int> parse_layers(std::string_view text);

// The sites chosen by --layers and --sites.
class SiteFilter {
 public:
  SiteFilter() = default;
  // "0-3,7" and "q_rope,logits" or "all". Empty text chooses everything.
  SiteFilter(std::string_view layers, std::string_view sites);

  SiteFilter within_layer(int layer) const {
    SiteFilter narrowed = *this;
    narrowed.layers_ = {layer};
    return narrowed;
  }
  SiteFilter without(Site site) const {
    SiteFilter narrowed = *this;
    narrowed.left_out_.insert(site);
    return narrowed;
  }
  bool operator==(const SiteFilter&) const = default;

  // Both are empty if the user named none.
  const std::set<int>& named_layers() const { return layers_; }
  const std::set<SiteName>& named_sites() const { return names_; }
  bool chooses_a_layer_site() const;

  // Throws if a chosen layer is not below `layers`.
  void require_layers_within(size_t layers) const;

  // Throws if a chosen name is not built in, nor that of one of these.
  void require_names_among(std::span<const Site> sites) const;

  // A trace keeps the sites outside the layers whatever --layers says...
  bool records(Site site, size_t tokens) const;
  // ...but with --layers they are judged only if --sites names them.
  bool judges(Site site) const;
  // Replay takes a site's recorded values on trust only if it judges them, or if they enter the
  // chosen layers from outside. So a site that --sites passes over cannot hide a fault.
  bool trusts(Site site) const;

  bool records_attention_weights(size_t tokens) const;
  // Whether scores or probabilities are chosen but left out for their size.
  bool omits_attention_weights(size_t tokens) const;

 private:
  bool chooses_layer(int layer) const { return layers_.empty() || layers_.contains(layer); }
  bool chooses_name(SiteName name) const { return names_.empty() || names_.contains(name); }

  std::set<int> layers_;
  std::set<SiteName> names_;
  std::set<Site> left_out_;
  bool all_sites_ = false;
};

}  // namespace lockstep
