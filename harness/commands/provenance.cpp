#include "harness/commands/provenance.hpp"

#include "engine/model/error.hpp"
#include "engine/model/text.hpp"
#include "harness/trace/ranks.hpp"
#include "harness/trace/site_map.hpp"
#include "reports/findings.hpp"

namespace lockstep {
namespace {

// Another order of rounding in 8 bits moves the logits by a few percent.
constexpr double most_change_by_rounding = 0.2;

double unobserved_change(const Trace& trace) {
  const std::string& text = trace.info.unobserved_change;
  return text.empty() ? 0 : parse_real(text, "unobserved_change");
}

std::string describe_change(const Trace& trace) {
  return fmt::format(
      "recording changed the logits by {:.2g} of their size, so some kernels that run unobserved "
      "were not judged",
      unobserved_change(trace));
}

void note_pairing(reports::Verdict& verdict, const Trace& trace,
                  std::vector<SiteJudgement>& sites) {
  const SiteMap map = SiteMap::parse(trace.info.map);
  for (SiteJudgement& site : sites) {
    if (site.finding && map.sources.contains(site.site))
      site.finding->tensor = map.sources.at(site.site).text();
  }
  if (!map.unpaired.empty()) {
    verdict.notes.push_back(
        fmt::format("tensors of the engine that are paired with no site, which `show` lists: {}",
                    map.unpaired.size()));
  }
}

}  // namespace

void note_provenance(reports::Verdict& verdict, const ReplayPlan& plan, const AnyModel& model,
                     std::vector<SiteJudgement>& sites) {
  if (model.has_engines_graph()) {
    verdict.notes.emplace_back(
        "the graph is the engine's own, so only its kernels are judged; give the source folder as "
        "--model to judge its wiring and conversion too");
  }
  std::vector<reports::Place> unconverted;
  for (size_t node : model.unconverted()) {
    while (!plan.graph[node].is_site) ++node;
    unconverted.push_back(place_of(plan.graph[node].site));
  }
  if (!unconverted.empty()) {
    verdict.warnings.push_back(fmt::format(
        "the GGUF file has nothing like the source's matrix of {}, which is replayed as it is",
        reports::by_site(unconverted)));
  }
  if (plan.trace->takes_embeddings())
    verdict.notes.emplace_back(
        "the engine was fed embeddings, which are taken on trust: embed is not judged");
  if (const size_t ranks = Shares::parse(plan.trace->info.shares).ranks; ranks > 0)
    verdict.notes.push_back(fmt::format("the dumps of {} ranks were joined", ranks));
  if (!plan.trace->info.map.empty()) note_pairing(verdict, *plan.trace, sites);
  if (unobserved_change(*plan.trace) > 0) verdict.notes.push_back(describe_change(*plan.trace));
}

std::string gap_in_provenance(const reports::Verdict& verdict, const Trace& trace,
                              const SiteFilter& filter) {
  if (unobserved_change(trace) > most_change_by_rounding)
    return describe_change(trace) + " (`lockstep-llama --observe logits` leaves them all on)";
  // Tensors that agree may be only those before a fault.
  if (!trace.info.map.empty() && filter.judges({sites::logits}) && !verdict.reaches_logits &&
      !trace.sites.contains({sites::logits}))
    return "no tensor holds the logits, so those that are paired may stop short of a fault";
  return "";
}

}  // namespace lockstep
