#include "harness/judge/coverage.hpp"

#include "base/error.hpp"
#include "harness/replay/power.hpp"
#include "harness/trace/identity.hpp"
#include "harness/trace/seal.hpp"
#include "reports/findings.hpp"

namespace lockstep {
namespace {

std::string tensor_name(Site site) { return fmt::format("'{}'", site.path()); }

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

Coverage::Coverage(const reference::Graph& graph, const Trace& trace, const JudgeOptions& options)
    : ledger(trace.timeline), graph_(graph), trace_(trace), options_(options) {
  size_t layers = reference::layers_of(graph);
  if (graph.empty()) {
    // The last layer that the trace holds may be the model's last.
    for (const auto& [site, stored] : trace.sites)
      layers = std::max(layers, static_cast<size_t>(site.layer + 1));
    layers = setting_of(options.expected->info.config, "layers").value_or(layers);
  }
  layers_ = static_cast<int>(layers);
  if (is_of_tokens(graph))
    stages_
        .emplace(Stages{trace, options.filter, layers_, options.shard.has_value(),
                        options.sample.has_value()})
        .open(ledger);
  require_same_sites_in_each_step();
  for (const std::string& gap : trace.gaps) ledger.leave_gap(gap);
}

void Coverage::require_same_sites_in_each_step() {
  const RowSet unrecorded = trace_.unrecorded_rows();
  for (const auto& [site, stored] : trace_.sites) {
    // Scores may be dropped as they grow.
    if (!options_.filter.judges(site) || site.layout() == SiteLayout::Keys) continue;
    const Timeline& timeline = trace_.timeline_of(stored.stream);
    bool step_before_holds = false;
    for (RowRange step; step.end < timeline.size();) {
      step = timeline.step_of(step.end);
      if (stored.stream.empty() && unrecorded.contains(step)) continue;
      const bool holds = !stored.rows.intersect(RowSet(step)).empty();
      const bool is_cut_short = step.end == timeline.size() && step_before_holds;
      if (!holds && (is_cut_short || !stages_ || !stored.stream.empty() ||
                     !only_serves_logits(site, layers_ - 1))) {
        return ledger.leave_gap(fmt::format("step {} lacks '{}', which other steps hold",
                                            timeline[step.begin].step, site.path()));
      }
      step_before_holds = holds;
    }
  }
}

void Coverage::open_tensors(const ReplayPlan& plan, const Portion& portion) {
  const RowSet all = trace_.all_rows();
  for (size_t index = portion.nodes.begin; index < std::min(portion.nodes.end, plan.graph.size());
       ++index) {
    const Site site = plan.graph[index].site;
    const RowSet rows = plan.rows_to_judge(index);
    const std::string& stream = plan.graph[index].stream;
    ledger.owe(tensor_name(site), rows, &trace_.timeline_of(stream));
    if (portion.rows && stream.empty()) {
      ledger.trust(tensor_name(site), all.without(*portion.rows), "the rows outside the sample");
    }
  }
}

void Coverage::settle_tensors(const std::vector<SiteJudgement>& sites) {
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
      ledger.leave_gap(name, ledger.still_owed(name),
                       fmt::format("the reference does not know {}, and so cannot judge {}",
                                   fmt::join(ops, ", "), reports::by_site(unknown)));
    } else if (site.result.is_recorded()) {
      const std::string words = "what is too noisy to judge: " + reports::by_site(noisy);
      ledger.trust(name, site.rows, words);
      ledger.trust(words);  // also where two traces are compared, and no tensor is owed
    }
  }
}

// An engine may dump few sites. What lies after them is then taken on trust.
void Coverage::settle_result(const std::vector<SiteJudgement>& sites, reports::Verdict& verdict) {
  const reference::Node& last = graph_.back();
  const auto own = std::ranges::find(sites, last.site, &SiteJudgement::site);
  verdict.reaches_logits = own != sites.end() && own->result.judged();
  if (!verdict.reaches_logits || own->rows.size() < trace_.timeline_of(last.stream).size())
    ledger.trust("all or part of " + tensor_name(last.site));
}

void Coverage::require_what_was_asked_for(const std::vector<SiteJudgement>& sites) {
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
  for (const reference::Node& node : graph_) {
    if (node.is_site && !reference::is_input(node.op)) in_model.push_back(node.site);
  }
  for (const SiteName name : graph_.empty() ? filter.named_sites() : std::set<SiteName>()) {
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

void Coverage::enter(const std::vector<SiteJudgement>& sites, reports::Verdict& verdict) {
  settle_tensors(sites);
  stages_ ? stages_->settle(ledger, sites) : settle_result(sites, verdict);
  if (!options_.allows_missing_sites) require_what_was_asked_for(sites);
  const bool is_embed_alone = verdict.judged() == 1 && sites.front().result.judged() &&
                              sites.front().site.name == sites::embed;
  if (is_embed_alone && !options_.shard && options_.filter.named_sites() != std::set{sites::embed})
    ledger.leave_gap("only 'embed' could be judged, which no kernel computes");
  if (verdict.method == "replay") enter_power(sites, ledger, verdict);
}

void Coverage::settle_files(reports::Verdict& verdict) {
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

void Coverage::close(reports::Verdict& verdict) {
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
