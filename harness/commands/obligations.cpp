#include "harness/commands/obligations.hpp"

#include "base/error.hpp"
#include "harness/compare/sampling.hpp"
#include "harness/replay/power.hpp"
#include "harness/trace/seal.hpp"
#include "reports/findings.hpp"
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

std::string tensor_name(Site site) { return fmt::format("'{}'", site.path()); }

std::string layers_named(const std::vector<size_t>& layers) {
  return fmt::format("layer{} {}", layers.size() > 1 ? "s" : "", reports::number_ranges(layers));
}

// No later row depends on these, so an engine computes them only where it wants logits.
bool only_serves_logits(Site site, int last_layer) {
  return site.name.follows_layers() || (site.layer == no_layer && !site.name.is_built_in()) ||
         (site.layer == last_layer && site.name >= SiteKind::AttnContext);
}

// Some engines name a step after the number of tokens before it.
bool follows_a_missing_step(const Timeline& timeline, int32_t step) {
  const auto first = std::ranges::find(timeline.rows(), step, &RowInfo::step);
  return first != timeline.rows().begin() && first != timeline.rows().end() &&
         std::prev(first)->step + 1 < step && first - timeline.rows().begin() != step;
}

// What happened to a dump is no fault of the engine's.
void withhold_causes(reports::Verdict& verdict, const std::string& doubt) {
  for (reports::Finding& finding : verdict.findings) {
    finding.cause.reset();
    finding.candidates.clear();
  }
  verdict.warnings.insert(verdict.warnings.begin(), "no cause is named, since " + doubt);
}

}  // namespace

Obligations::Obligations(const Trace& trace, const AnyModel* model, const JudgeOptions& options)
    : ledger(trace.timeline), trace_(trace), model_(model), options_(options) {
  // Without a model, the last layer that the trace holds may be the model's last.
  for (const auto& [site, stored] : trace.sites) layers_ = std::max(layers_, site.layer + 1);
  if (model != nullptr) layers_ = static_cast<int>(model->layers());
  open_stages();
  require_same_sites_in_each_step();
  for (const std::string& gap : trace.gaps) ledger.leave_gap(gap);
}

void Obligations::open_stages() {
  const RowSet all = trace_.all_rows();
  for (int stage = 0; stage <= layers_; ++stage) ledger.owe(stage_name(stage, layers_), all);
  ledger.owe("the logits", rows_chosen_from(trace_));

  ledger.trust("the lookup", trace_.embedded_rows(), "given embeddings");
  const std::set<int>& chosen = options_.filter.named_layers();
  if (chosen.empty()) return;
  if (!options_.filter.judges({sites::embed})) ledger.trust("the lookup", all, "the lookup");
  std::vector<size_t> others;
  for (int layer = 0; layer < layers_; ++layer) {
    if (!chosen.contains(layer)) others.push_back(static_cast<size_t>(layer));
  }
  for (const size_t layer : others)
    ledger.trust(fmt::format("layer {}", layer), all, layers_named(others));
}

void Obligations::require_same_sites_in_each_step() {
  const Timeline& timeline = trace_.timeline;
  std::vector<RowRange> steps;
  for (size_t row = 0; row < timeline.size(); row = steps.back().end)
    steps.push_back(timeline.step_of(row));
  const RowSet unrecorded = trace_.unrecorded_rows();
  std::erase_if(steps, [&](RowRange step) { return unrecorded.contains(step); });
  for (const auto& [site, stored] : trace_.sites) {
    // Scores may be dropped as they grow.
    if (!options_.filter.judges(site) || site.layout() == SiteLayout::Keys) continue;
    bool step_before_holds = false;
    for (const RowRange step : steps) {
      const bool holds = !stored.rows.intersect(RowSet(step)).empty();
      const bool is_cut_short = step.end == timeline.size() && step_before_holds;
      if (!holds && (is_cut_short || !only_serves_logits(site, layers_ - 1))) {
        return ledger.leave_gap(fmt::format("step {} lacks '{}', which other steps hold",
                                            timeline[step.begin].step, site.path()));
      }
      step_before_holds = holds;
    }
  }
}

void Obligations::open_tensors(const ReplayPlan& plan, const Portion& portion) {
  const RowSet all = trace_.all_rows();
  for (size_t index = portion.nodes.begin; index < std::min(portion.nodes.end, plan.graph.size());
       ++index) {
    const Site site = plan.graph[index].site;
    const RowSet rows = plan.rows_to_judge(index);
    ledger.owe(tensor_name(site), rows);
    if (portion.rows) {
      ledger.trust(tensor_name(site), all.without(*portion.rows), "the rows outside the sample");
    }
  }
}

void Obligations::settle_tensors(const std::vector<SiteJudgement>& sites) {
  std::vector<reports::Place> noisy;
  std::vector<reports::Place> unknown;
  std::set<std::string_view> ops;
  for (const SiteJudgement& site : sites) {
    if (site.result.status != reports::SiteStatus::Unjudged) continue;
    (site.unknown_op.empty() ? noisy : unknown).push_back(site.result.place);
    if (!site.unknown_op.empty()) ops.insert(site.unknown_op);
  }
  for (const SiteJudgement& site : sites) {
    const std::string name = tensor_name(site.site);
    if (!site.rows_in_doubt.empty()) {
      const char* words = "a few rows that read cached tokens, whose experts are not known";
      ledger.trust(name, site.rows_in_doubt, words);
      ledger.trust(words);  // also where --rows judged copies of them
    }
    if (site.result.judged()) {
      ledger.judged(name, site.rows);
    } else if (!site.unknown_op.empty()) {
      ledger.leave_gap(name, trace_.all_rows(),
                       fmt::format("the reference does not know {}, and so cannot judge {}",
                                   fmt::join(ops, ", "), reports::by_site(unknown)));
    } else if (site.result.is_recorded()) {
      const std::string words = "what is too noisy to judge: " + reports::by_site(noisy);
      ledger.trust(name, site.rows, words);
      ledger.trust(words);  // also where two traces are compared, and no tensor is owed
    }
  }
}

void Obligations::settle_stages(const std::vector<SiteJudgement>& sites) {
  const Timeline& timeline = trace_.timeline;
  std::vector<int> reached(timeline.size(), -1);  // how many stages; -1 if no site holds the row
  const auto reach = [&](const RowSet& rows, int stages) {
    for (const RowRange run : rows.runs()) {
      for (size_t row = run.begin; row < run.end; ++row)
        reached[row] = std::max(reached[row], stages);
    }
  };
  std::map<Site, const SiteJudgement*> own;
  for (const SiteJudgement& site : sites) own[site.site] = &site;
  for (const auto& [site, stored] : trace_.sites) {
    if (!options_.filter.judges(site)) continue;
    const bool is_judged = own.contains(site) && own[site]->result.judged();
    // The tensors' entries answer for a sample, and other shards for their own.
    const bool is_elsewhere = options_.shard && !own.contains(site);
    reach(stored.rows,
          is_elsewhere || (is_judged && options_.sample) ? stages_up_to(site, layers_) : 0);
    if (is_judged) reach(own[site]->rows, stages_up_to(site, layers_));
  }
  // A row is judged in a layer also by a later row that reads it there.
  for (size_t row = timeline.size(); row-- > 0;) {
    if (const auto previous = timeline.previous(row))
      reached[*previous] = std::max(reached[*previous], std::min(reached[row], layers_ + 1));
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
  for (int stage = 0; stage <= layers_ + 1; ++stage) {
    const std::string name = stage_name(stage, layers_);
    ledger.judged(name,
                  RowSet::where(timeline.size(), [&](size_t row) { return reached[row] > stage; }));
    if (stage > 0 && stage <= layers_ && !ledger.still_owed(name).empty())
      open_layers.push_back(static_cast<size_t>(stage - 1));
  }
  const RowSet all = trace_.all_rows();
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

void Obligations::require_what_was_asked_for(const std::vector<SiteJudgement>& sites) {
  const SiteFilter& filter = options_.filter;
  std::set<Site> compared;
  for (const SiteJudgement& site : sites) {
    if (site.result.is_recorded()) compared.insert(site.site);
  }
  for (const auto& [site, stored] : trace_.sites) {
    if (options_.shard && filter.judges(site)) compared.insert(site);  // by some shard
  }
  // One list of sites may serve several models, of which some have no such site.
  std::vector<Site> in_model;
  if (model_ != nullptr) in_model = model_->sites(1).order;
  for (const SiteName name : model_ == nullptr ? filter.named_sites() : std::set<SiteName>()) {
    for (int layer = 0; layer < (name.is_in_layers() ? std::max(layers_, 1) : 1); ++layer) {
      if (name.is_built_in() && !name.is_input())
        in_model.push_back({name, name.is_in_layers() ? layer : no_layer});
    }
  }
  std::vector<reports::Place> absent;
  for (const Site site : in_model) {
    if (filter.named_sites().contains(site.name) && filter.judges(site) && !compared.contains(site))
      absent.push_back(place_of(site));
  }
  if (!absent.empty())
    ledger.leave_gap(
        fmt::format("sites that were asked for are absent: {}", reports::by_site(absent)));
  for (const int layer : filter.named_layers()) {
    if (std::ranges::count(compared, layer, &Site::layer) == 0 && filter.chooses_a_layer_site())
      ledger.leave_gap(fmt::format("layer {} was asked for, and is absent", layer));
  }
}

void Obligations::enter(const std::vector<SiteJudgement>& sites, reports::Verdict& verdict) {
  settle_tensors(sites);
  settle_stages(sites);
  if (!options_.allows_missing_sites) require_what_was_asked_for(sites);
  const bool is_embed_alone = verdict.judged() == 1 && sites.front().result.judged() &&
                              sites.front().site.name == sites::embed;
  if (is_embed_alone && !options_.shard && options_.filter.named_sites() != std::set{sites::embed})
    ledger.leave_gap("only 'embed' could be judged, which no kernel computes");
  enter_power(sites, ledger, verdict);
}

void Obligations::settle_files(reports::Verdict& verdict) {
  if (!trace_.passed_over.empty())
    ledger.trust("what was dumped but not read: " + first_few(trace_.passed_over));
  if (!options_.audits) return;
  // Passing shards share the reading among them.
  const reports::Shard share =
      verdict.findings.empty() ? options_.shard.value_or(reports::Shard()) : reports::Shard();
  const std::vector<std::string> altered = find_altered(trace_, share.index - 1, share.count);
  const std::string doubt = "the dump has changed since it was recorded: " + first_few(altered);
  if (verdict.findings.empty()) {
    if (!altered.empty()) ledger.trust("what changed after the recording: " + first_few(altered));
    return;
  }
  const reports::Finding& first = verdict.findings.front();
  if (follows_a_missing_step(trace_.timeline, first.step)) {
    const std::string hole = fmt::format("there is no step {}", first.step - 1);
    if (site_at(first.place).name == sites::positions && first.actual > first.expected)
      throw Error("trace '{}': {}, and step {} goes on from its rows", trace_.name, hole,
                  first.step);
    withhold_causes(verdict, hole);
  } else if (!altered.empty()) {
    withhold_causes(verdict, doubt);
  }
}

void Obligations::close(reports::Verdict& verdict) {
  settle_files(verdict);
  const std::vector<std::string> gaps = ledger.gaps();
  if (verdict.outcome != reports::Outcome::Pass) {
    verdict.trusted = ledger.trusted();
    return;
  }
  if (!gaps.empty() && !options_.allow_partial) {
    verdict.outcome = reports::Outcome::Error;
    verdict.error =
        fmt::format("trace '{}': {}; {}", trace_.name, gaps.front(), options_.excuse_for_gaps);
    if (!verdict.shard) throw Error("{}", verdict.error);
    return;
  }
  for (const std::string& gap : gaps) ledger.trust("a gap: " + gap);
  verdict.trusted = ledger.trusted();
}

}  // namespace lockstep
