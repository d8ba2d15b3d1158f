#pragma once

#include "harness/trace/trace.hpp"

// Which of an engine's own tensors holds each site. docs/your-engine.md describes the file.
namespace lockstep {

struct SiteMap {
  struct Source {
    std::string tensor;
    std::optional<size_t> column = {};  // where the site starts, if it is only a part

    std::string text() const;
  };

  // Throws unless the text is a map of a known version.
  static SiteMap parse(std::string_view text);
  std::string to_json(bool is_indented) const;

  std::map<Site, Source> sources;
  std::vector<std::string> unpaired;
  std::vector<std::string> rival_logits = {};  // unpaired ones that may be the engine's last word
};

// The trace with its loose tensors as sites, and the map among its attributes. Throws if the map
// does not fit the tensors or the model's sites.
std::unique_ptr<Trace> apply_map(std::unique_ptr<Trace> trace, SiteMap map,
                                 const KnownSites& of_model);

}  // namespace lockstep
