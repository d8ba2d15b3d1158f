#include "harness/language/stages.hpp"

#include <fmt/format.h>

#include "harness/language/sampling.hpp"
#include "reports/wording.hpp"

namespace lockstep {
namespace {

// A row goes through the lookup, which is stage 0, each layer, and then the logits.
std::string stage_name(int stage, int layers) {
  if (stage == 0) return "the lookup";
  return stage <= layers ? fmt::format("layer {}", stage - 1) : "the logits";
}

// How many stages lie behind a site.
int stages_up_to(Site site, int layers) {
  if (site.name == sites::logits) return layers + 2;
  if (site.name.follows_layers()) return layers + 1;
  if (site.layer == no_layer) return site.name == sites::embed ? 1 : 0;
  return site.layer + (site.name == sites::layer_out ? 2 : 1);
}

std::string layers_named(const std::vector<size_t>& layers) {
  return fmt::format("layer{} {}", layers.size() > 1 ? "s" : "", reports::number_ranges(layers));
}

}  // namespace

void Stages::open(Ledger& ledger) const {
  const RowSet all = trace.all_rows();
  for (int stage = 0; stage <= layers; ++stage) ledger.owe(stage_name(stage, layers), all);
  ledger.owe("the logits", rows_chosen_from(trace));

  ledger.trust("the lookup", trace.embedded_rows(), "given embeddings");
  const std::set<int>& chosen = filter.named_layers();
  if (chosen.empty()) return;
  if (!filter.judges({sites::embed})) ledger.trust("the lookup", all, "the lookup");
  std::vector<size_t> others;
  for (int layer = 0; layer < layers; ++layer) {
    if (!chosen.contains(layer)) others.push_back(static_cast<size_t>(layer));
  }
  for (const size_t layer : others)
    ledger.trust(fmt::format("layer {}", layer), all, layers_named(others));
}

void Stages::settle(Ledger& ledger, const std::vector<SiteJudgement>& sites) const {
  const Timeline& timeline = trace.timeline;
  std::vector<int> reached(timeline.size(), -1);  // how many stages; -1 if no site holds the row
  const auto reach = [&](const RowSet& rows, int stages) {
    for (const RowRange run : rows.runs()) {
      for (size_t row = run.begin; row < run.end; ++row)
        reached[row] = std::max(reached[row], stages);
    }
  };
  std::map<Site, const SiteJudgement*> own;
  for (const SiteJudgement& site : sites) own[site.site] = &site;
  for (const auto& [site, stored] : trace.sites) {
    if (!filter.judges(site) || !stored.stream.empty()) continue;
    const bool is_judged = own.contains(site) && own[site]->result.judged();
    // The tensors' entries answer for a sample, and other shards for their own.
    const bool is_elsewhere = is_a_shard && !own.contains(site);
    reach(stored.rows, is_elsewhere || (is_judged && is_a_sample) ? stages_up_to(site, layers) : 0);
    if (is_judged) reach(own[site]->rows, stages_up_to(site, layers));
  }
  // A row is judged in a layer also by a later row that reads it there.
  for (size_t row = timeline.size(); row-- > 0;) {
    if (const auto previous = timeline.previous(row))
      reached[*previous] = std::max(reached[*previous], std::min(reached[row], layers + 1));
  }
  if (const auto unheld = std::ranges::find(reached.rbegin(), reached.rend(), -1);
      unheld != reached.rend()) {
    const RowInfo& row = timeline[static_cast<size_t>(reached.rend() - unheld) - 1];
    ledger.leave_gap(fmt::format("no site holds position {} of sequence {}, in step {}",
                                 row.position, row.sequence, row.step));
  }

  // An engine may dump few sites. What lies after them is then taken on trust.
  const size_t wanted_logits = ledger.still_owed("the logits").size();
  std::vector<size_t> open_layers;
  for (int stage = 0; stage <= layers + 1; ++stage) {
    const std::string name = stage_name(stage, layers);
    ledger.judged(name,
                  RowSet::where(timeline.size(), [&](size_t row) { return reached[row] > stage; }));
    if (stage > 0 && stage <= layers && !ledger.still_owed(name).empty())
      open_layers.push_back(static_cast<size_t>(stage - 1));
  }
  const RowSet all = trace.all_rows();
  ledger.trust("the lookup", all, "the lookup");
  for (const size_t layer : open_layers)
    ledger.trust(fmt::format("layer {}", layer), all,
                 "all or part of " + layers_named(open_layers));
  const size_t open_logits = ledger.still_owed("the logits").size();
  ledger.trust("the logits", all,
               open_logits == wanted_logits
                   ? "the logits"
                   : fmt::format("the logits of {} of the {} rows that a token is chosen from",
                                 open_logits, wanted_logits));
}

}  // namespace lockstep
