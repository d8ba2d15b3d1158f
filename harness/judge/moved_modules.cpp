#include "harness/judge/moved_modules.hpp"

#include "harness/judge/provenance.hpp"
#include "reports/findings.hpp"

namespace lockstep {
namespace {

// One module lacks a factor, and a later one has it. A patched model may do that in any version.
bool only_moves_a_factor(const std::vector<reports::Finding>& findings) {
  constexpr double precision_of_a_fit = 0.02;
  std::map<std::optional<int>, double> products;  // by layer
  for (const reports::Finding& finding : findings) {
    if (!finding.pattern || !finding.pattern->factor) return false;
    products.try_emplace(finding.place.layer, 1).first->second *= *finding.pattern->factor;
  }
  return std::ranges::all_of(
             products,
             [&](const auto& layer) { return std::abs(layer.second - 1) < precision_of_a_fit; }) &&
         findings.size() > products.size();
}

}  // namespace

void excuse_moved_modules(reports::Verdict& verdict, const Trace& trace,
                          const reference::GraphOrigin& origin, JudgeOptions options,
                          const std::function<reports::Verdict(const JudgeOptions&)>& judge) {
  constexpr double far_off = 4;  // times the limit
  if (verdict.findings.empty() || !are_both_of_transformers(trace, origin) ||
      !trace.sites.contains({sites::logits}) ||
      (trace.info.engine == origin.maker && !only_moves_a_factor(verdict.findings)))
    return;
  std::vector<reports::Place> moved;
  for (const reports::SiteResult& site : verdict.sites) {
    if (site.ratio < far_off || site_at(site.place).name == sites::logits) continue;
    moved.push_back(site.place);
    options.filter = options.filter.without(site_at(site.place));
  }
  if (moved.empty()) return;
  options.names_causes = false;
  reports::Verdict again = judge(options);
  if (!again.findings.empty()) return;
  again.trusted.push_back("where the engine's modules end, at " + reports::by_site(moved));
  again.shard = verdict.shard;
  verdict = std::move(again);
}

}  // namespace lockstep
