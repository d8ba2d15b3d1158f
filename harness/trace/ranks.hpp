#pragma once

#include "harness/trace/trace.hpp"

// The dumps of an engine that splits a model over several devices. docs/batches.md describes them.
namespace lockstep {

// A site of a joined trace that holds one rank's values beside the model's own site.
struct SiteOfRank {
  Site whole;
  size_t rank = 0;
  bool is_partial_sum = false;  // if not, it is a copy that differs from the first

  Site site() const;
  static std::optional<SiteOfRank> of(Site site);
};

// Which ranks a joined trace's values came from.
struct Shares {
  struct Share {
    size_t rank = 0;
    RowRange columns;
  };

  size_t ranks = 0;
  std::map<Site, std::vector<Share>> by_site;

  // From TraceInfo::shares, which may be empty.
  static Shares parse(std::string_view text);
  std::string to_json() const;
  std::optional<size_t> rank_at(Site site, size_t column) const;
};

// The model's sites as one rank may dump them, with "SITE.partial" for each.
KnownSites sites_of_a_rank(KnownSites known);

// Throws if the ranks ran different steps, or if their shares do not make up a site.
std::unique_ptr<Trace> join_ranks(std::vector<std::unique_ptr<Trace>> ranks,
                                  const KnownSites& known);

}  // namespace lockstep
