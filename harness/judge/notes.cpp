#include "harness/judge/notes.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <utility>

#include "harness/replay/gains.hpp"

namespace lockstep {
namespace {

void add_warnings(reports::Verdict& verdict, const std::vector<std::string>& warnings) {
  constexpr size_t most = 4;
  for (size_t i = 0; i < std::min(most, warnings.size()); ++i)
    verdict.warnings.push_back(warnings[i]);
  if (warnings.size() > most)
    verdict.warnings.push_back(fmt::format("so are {} more sites", warnings.size() - most));
}

// The sites inside the first failing span.
void suggest_sites(reports::Verdict& verdict, const ReplayPlan& plan,
                   const std::vector<SiteJudgement>& sites) {
  const auto first = std::ranges::find_if(
      sites, [](const SiteJudgement& site) { return site.finding.has_value(); });
  if (first == sites.end() || !first->span_start) return;
  std::vector<std::string_view> inside;
  std::set<int> layers;
  const size_t start = first->span_start->name.is_input() ? 0 : plan.index_of(*first->span_start);
  for (size_t index = start; index < plan.index_of(first->site); ++index) {
    const reference::Node& node = plan.graph[index];
    const bool is_missing = node.is_site && node.site.layout() != SiteLayout::Keys &&
                            plan.options.filter.judges(node.site) &&
                            plan.rows_to_judge(index).empty();
    if (!is_missing || (!node.site.name.is_built_in() && !plan.is_computed(index))) continue;
    inside.push_back(node.site.name.text());
    if (node.site.layer != no_layer) layers.insert(node.site.layer);
  }
  if (layers.size() > 1) {
    verdict.notes.push_back(fmt::format("to narrow it down, record layer_out in layers {}-{}",
                                        *layers.begin(), *layers.rbegin()));
  } else if (!inside.empty()) {
    verdict.notes.push_back(
        fmt::format("to narrow it down, record {}{}", fmt::join(inside, ", "),
                    layers.empty() ? "" : fmt::format(" in layer {}", *layers.begin())));
  }
}

// The first wrong row is the one at the lowest position. If the fault were in attention itself,
// that would hardly be one that reads a cached prefix.
void suspect_cached_prefix(reports::Verdict& verdict, const ReplayPlan& plan,
                           const std::vector<SiteJudgement>& sites) {
  const auto first = std::ranges::find_if(
      sites, [](const SiteJudgement& site) { return site.finding.has_value(); });
  if (first == sites.end() || !plan.graph[plan.index_of(first->site)].stream.empty() ||
      !plan.mixes_tokens(plan.index_of(first->site)))
    return;
  const int32_t sequence = plan.trace->timeline[first->finding_row].sequence;
  const RowSet unrecorded = plan.trace->unrecorded_rows();
  const auto cached =
      std::ranges::count_if(plan.trace->timeline.history(first->finding_row), [&](size_t row) {
        return unrecorded.contains(row) || plan.trace->timeline[row].sequence != sequence;
      });
  if (cached == 0) return;
  verdict.notes.push_back(fmt::format(
      "sequence {} took its first {} tokens from a cache; if it passes without them, that entry "
      "was stale",
      sequence, cached));
}

// No op reads them, so the sites around them are judged across them.
void note_other_sites(reports::Verdict& verdict, const ReplayPlan& plan) {
  std::set<std::string_view> others;
  for (const auto& [site, stored] : plan.trace->sites) {
    if (plan.passes_over(site)) others.insert(site.name.text());
  }
  if (others.empty()) return;
  verdict.notes.push_back(fmt::format("recorded, but no sites of the graph, and so passed over: {}",
                                      fmt::join(others, ", ")));
}

void note_schemes(reports::Verdict& verdict, const PreparedReplay& prepared) {
  const auto& graph = prepared.plan.graph;
  const auto quantised = std::ranges::find_if(
      graph, [](const reference::Node& node) { return !node.input_schemes.empty(); });
  if (quantised != graph.end() && !prepared.how.numerics.activations) {
    reference::Scheme scheme = quantised->input_schemes.front();
    const bool is_static = !std::exchange(scheme.fixed_scales, {}).empty();
    verdict.notes.push_back(
        fmt::format("the checkpoint lets the engine round the inputs of products to {}{}",
                    scheme.text("token"), is_static ? ", with static scales" : ""));
  }
  const auto& grid = prepared.weight_grid;
  if (!grid || grid->scheme.rule != reference::Scheme::Rule::Unknown) return;
  verdict.numerics->weights = grid->scheme.text("channel");
  std::string note = "the weights' exact grid is unknown, so their rounding counts as noise";
  if (const auto& both = grid->sensitivities) {
    note +=
        fmt::format(": a product must be off by {:.2g}% to fail, and with a known grid by {:.2g}%",
                    100 * both->first, 100 * both->second);
  }
  verdict.notes.push_back(note);
}

}  // namespace

void add_notes(reports::Verdict& verdict, const PreparedReplay& prepared,
               const std::vector<SiteJudgement>& sites) {
  const ReplayPlan& plan = prepared.plan;
  const Trace& trace = *plan.trace;
  for (const SiteJudgement& site : sites) {
    if (!site.remark.empty()) verdict.notes.push_back(site.remark);
  }
  note_schemes(verdict, prepared);
  add_warnings(verdict, gain_warnings(plan, sites));
  if (plan.options.numerics.cache.mixed) {
    verdict.notes.push_back(fmt::format("groups of tokens that were quantised and then read: {}",
                                        trace.timeline.quantizations().size()));
  }
  suggest_sites(verdict, plan, sites);
  suspect_cached_prefix(verdict, plan, sites);
  note_other_sites(verdict, plan);
  const size_t vocab = vocab_of(plan.graph);
  const auto logits = trace.sites.find({sites::logits});
  if (logits != trace.sites.end() && logits->second.shape.cols() > vocab) {
    verdict.notes.push_back(
        fmt::format("logit columns from {} on are past the vocabulary and were ignored", vocab));
  }
}

}  // namespace lockstep
