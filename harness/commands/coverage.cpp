#include "harness/commands/coverage.hpp"

#include <fmt/format.h>

#include "engine/model/error.hpp"
#include "harness/commands/provenance.hpp"
#include "harness/findings/tally.hpp"
#include "harness/run/open_trace.hpp"
#include "reports/findings.hpp"

namespace lockstep {
namespace {

using reports::Verdict;

// No later row depends on these, so an engine computes them only where it wants logits.
bool only_serves_logits(Site site, int last_layer) {
  return site.name.follows_layers() || (site.layer == no_layer && !site.name.is_built_in()) ||
         (site.layer == last_layer && site.name >= SiteKind::AttnContext);
}

std::string gap_in_steps(const Trace& trace, const SiteFilter& filter, int last_layer) {
  const Timeline& timeline = trace.timeline;
  std::vector<RowRange> steps;
  for (size_t row = 0; row < timeline.size(); row = steps.back().end)
    steps.push_back(timeline.step_of(row));
  std::vector<bool> is_held(timeline.size());
  for (const auto& [site, stored] : trace.sites) {
    if (!filter.judges(site)) continue;
    stored.rows.mark_in(is_held);
    if (site.layout() == SiteLayout::Keys) continue;  // they may be dropped as they grow
    bool step_before_holds = false;
    for (const RowRange step : steps) {
      const bool holds = !stored.rows.intersect(RowSet(step)).empty();
      const bool is_cut_short = step.end == timeline.size() && step_before_holds;
      if (!holds && (is_cut_short || !only_serves_logits(site, last_layer))) {
        return fmt::format("step {} lacks '{}', which other steps hold", timeline[step.begin].step,
                           site.path());
      }
      step_before_holds = holds;
    }
  }
  // Any other row is at least read by a later one.
  for (size_t row = 0; row < timeline.size(); ++row) {
    if (timeline.is_last(row) && !is_held[row]) {
      return fmt::format("no site holds position {} of sequence {}, in step {}",
                         timeline[row].position, timeline[row].sequence, timeline[row].step);
    }
  }
  return "";
}

std::string gap_in_sites(const Verdict& verdict, const Trace& trace, const SiteFilter& filter,
                         const AnyModel* model, int last_layer) {
  std::set<Site> compared;
  std::set<int> layers;
  for (const reports::SiteResult& site : verdict.sites) {
    if (!site.is_recorded()) continue;
    compared.insert(site_at(site.place));
    if (site.place.layer) layers.insert(*site.place.layer);
  }
  for (const auto& [site, stored] : trace.sites) {
    if (!verdict.shard || !filter.judges(site)) continue;
    compared.insert(site);  // by some shard
    layers.insert(site.layer);
  }
  // One list of sites may serve several models, of which some have no such site.
  std::vector<Site> in_model;
  if (model != nullptr) in_model = model->sites(1).order;
  for (const SiteName name : model == nullptr ? filter.named_sites() : std::set<SiteName>()) {
    for (int layer = 0; layer <= (name.is_in_layers() ? std::max(last_layer, 0) : 0); ++layer) {
      if (name.is_built_in() && !name.is_input())
        in_model.push_back({name, name.is_in_layers() ? layer : no_layer});
    }
  }
  std::vector<reports::Place> absent;
  for (const Site site : in_model) {
    if (!filter.named_sites().contains(site.name) || !filter.judges(site) ||
        compared.contains(site))
      continue;
    absent.push_back(place_of(site));
  }
  if (!absent.empty())
    return fmt::format("sites that were asked for are absent: {}", reports::by_site(absent));
  for (const int layer : filter.named_layers()) {
    if (!layers.contains(layer) && filter.chooses_a_layer_site())
      return fmt::format("layer {} was asked for, and is absent", layer);
  }
  return "";
}

bool judges_only_the_embedding(const Verdict& verdict, const SiteFilter& filter) {
  return !verdict.shard && verdict.judged() == 1 && verdict.sites.front().judged() &&
         site_at(verdict.sites.front().place).name == sites::embed &&
         filter.named_sites() != std::set{sites::embed};
}

}  // namespace

void require_coverage(const Verdict& verdict, const Trace& trace, const AnyModel* model,
                      const JudgeOptions& options) {
  if (verdict.outcome != reports::Outcome::Pass || options.allow_partial) return;
  // Without a model, the last layer that the trace holds may be the model's last.
  int last_layer = no_layer;
  for (const auto& [site, stored] : trace.sites) last_layer = std::max(last_layer, site.layer);
  if (model != nullptr) last_layer = static_cast<int>(model->layers()) - 1;

  std::string gap = gap_in_steps(trace, options.filter, last_layer);
  if (gap.empty() && !options.allows_missing_sites)
    gap = gap_in_sites(verdict, trace, options.filter, model, last_layer);
  if (gap.empty() && judges_only_the_embedding(verdict, options.filter))
    gap = "only 'embed' could be judged, which no kernel computes";
  if (gap.empty()) gap = gap_in_provenance(verdict, trace, options.filter);
  if (!gap.empty()) throw Error("trace '{}': {}; {}", trace.name, gap, options.excuse_for_gaps);
}

}  // namespace lockstep
