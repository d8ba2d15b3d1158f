#include "harness/replay/weight_grid.hpp"

#include "harness/replay/replay.hpp"

namespace lockstep {
namespace {

using reference::Scheme;
using Judgements = std::vector<SiteJudgement>;

// Only the sites that depend on a matrix of weights.
Judgements replay_under(const Scheme& scheme, const AlignedTrace& trace,
                        const reference::Graph& graph, ReplayOptions options) {
  options.numerics.weights = scheme;
  const ReplayPlan plan(trace, graph, options);
  Judgements sites = replay(plan);
  std::erase_if(sites, [&](const SiteJudgement& site) {
    const size_t index = plan.index_of(site.site);
    return !site.result.is_recorded() ||
           (reference::kind_of(graph[index].op) != reference::OpKind::Product && !site.span_start);
  });
  return sites;
}

// The largest RMS error over its limit, at the sites that pass if the rounding counts as noise.
double misfit_of(const Judgements& sites, const Judgements& as_noise) {
  std::optional<double> largest;
  for (size_t i = 0; i < sites.size(); ++i) {
    if (as_noise[i].finding) continue;
    if (sites[i].finding) return INFINITY;
    if (sites[i].largest_rms) largest = std::max(largest.value_or(0), sites[i].largest_rms->ratio);
  }
  return largest.value_or(INFINITY);
}

double median_sensitivity(const Judgements& sites) {
  std::vector<double> all;
  for (const SiteJudgement& site : sites) {
    if (site.result.sensitivity) all.push_back(*site.result.sensitivity);
  }
  std::ranges::sort(all);
  return all.empty() ? NAN : all[all.size() / 2];
}

std::vector<SiteFilter> layers_to_try(const Trace& trace, const SiteFilter& filter) {
  std::set<int> layers;
  for (const auto& [site, stored] : trace.sites) {
    if (site.layer != no_layer && filter.judges(site)) layers.insert(site.layer);
  }
  if (layers.size() < 2) return {filter};
  return {filter.within_layer(*layers.begin()), filter.within_layer(*layers.rbegin())};
}

}  // namespace

WeightGrid find_weight_grid(const AlignedTrace& trace, const reference::Graph& graph,
                            ReplayOptions options) {
  constexpr size_t rows_to_try = 16;
  const Scheme stated = options.numerics.weights.value();
  WeightGrid unknown{stated.as_noise()};
  if (options.rows.empty()) return unknown;
  const size_t first = options.rows.runs().front().begin;
  options.rows = options.rows.intersect(RowSet({first, first + rows_to_try}));
  Scheme usual = stated;
  usual.rule = Scheme::Rule::Usual;

  for (const SiteFilter& filter : layers_to_try(*trace, options.filter)) {
    options.filter = filter;
    const Judgements as_noise = replay_under(unknown.scheme, trace, graph, options);
    std::pair<double, Scheme> best{INFINITY, {}};
    for (const Scheme& scheme : usual.conventions(options.numerics.narrow_type())) {
      const Judgements sites = replay_under(scheme, trace, graph, options);
      if (const double misfit = misfit_of(sites, as_noise); misfit < best.first)
        best = {misfit, scheme};
      if (!unknown.sensitivities && std::isfinite(median_sensitivity(as_noise)))
        unknown.sensitivities = {median_sensitivity(as_noise), median_sensitivity(sites)};
      if (stated.rule == Scheme::Rule::Unknown) return unknown;
    }
    if (best.first <= 1) return {best.second};
  }
  return unknown;
}

}  // namespace lockstep
