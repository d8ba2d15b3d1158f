#include "harness/commands/check.hpp"

#include "base/error.hpp"
#include "harness/commands/advice.hpp"
#include "harness/commands/conclude.hpp"
#include "harness/commands/moved_modules.hpp"
#include "harness/commands/provenance.hpp"
#include "harness/commands/shard.hpp"
#include "harness/compare/prompts.hpp"
#include "harness/diagnosis/causes.hpp"
#include "harness/diagnosis/diagnoser.hpp"
#include "harness/replay/gains.hpp"
#include "harness/replay/rank_nodes.hpp"
#include "harness/trace/identity.hpp"
#include "reports/findings.hpp"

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
  if (first == sites.end() || !plan.mixes_tokens(plan.index_of(first->site))) return;
  const int32_t sequence = plan.timeline[first->finding_row].sequence;
  const RowSet unrecorded = plan.trace->unrecorded_rows();
  const auto cached =
      std::ranges::count_if(plan.timeline.history(first->finding_row), [&](size_t row) {
        return unrecorded.contains(row) || plan.timeline[row].sequence != sequence;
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

reference::Graph graph_for(const Trace& trace, const AnyModel& model) {
  const bool lacks_the_past = trace.timeline.start_in_the_middle().has_value();
  reference::Graph graph = with_nodes_of_ranks(
      model.graph(lacks_the_past ? trace.timeline.reach() : trace.timeline.longest()), trace);
  for (reference::Node& node : graph) {
    bool needs_the_past = node.type.has(reference::AxisMark::Key);
    for (size_t i = 0; i < node.inputs.size(); ++i)
      needs_the_past |= reference::reads_history(node.op, i);
    if (!needs_the_past || (!lacks_the_past && trace.info.unmodelled.empty())) continue;
    node.op =
        reference::Unknown{lacks_the_past ? "the tokens before the trace" : trace.info.unmodelled};
    node.inputs.clear();
  }
  return graph;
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

void require_made_by(const Trace& trace, const AnyModel& model) {
  const TraceInfo& info = trace.info;
  if (!info.architecture_id.empty() && info.architecture_id != model.architecture_id()) {
    throw Error("trace '{}' is of a different model than '{}': another architecture ({})",
                trace.name, model.path().string(),
                first_difference(info.config, model.architecture()));
  }
  if (!info.weights_id.empty() && info.weights_id != model.weights_id()) {
    throw Error("trace '{}' is of a different model than '{}': other weights", trace.name,
                model.path().string());
  }
}

PreparedReplay::PreparedReplay(const Trace& trace, const AnyModel& model,
                               const JudgeOptions& options, const RowSet& rows)
    : numerics(resolve_numerics(trace, options)),
      aligned(trace, resolve_qk_order(trace, options.qk_order, model.qk_order()), model.qk_order()),
      how{options.filter,       rows,
          numerics.numerics,    options.compute_for(model, trace.timeline.size()),
          model.is_described(), options.audits},
      plan(aligned, graph_for(trace, model), how) {
  require_within(options.filter, model);
  if (!trace.info.unmodelled.empty() && !options.allow_partial) {
    throw Error(
        "trace '{}': the engine was given {}, which the reference does not model; "
        "--allow-partial judges all but attention",
        trace.name, trace.info.unmodelled);
  }
  std::vector<Token> tokens;
  for (const RowInfo& row : trace.timeline.rows()) tokens.push_back(row.token);
  concerning(fmt::format("trace '{}'", trace.name), [&] { model.require_known(tokens); });
  if (const Model* family = model.built_in()) numerics.numerics.cache.validate(family->config());
  if (!how.numerics.weights) return;
  weight_grid = find_weight_grid(aligned, plan.graph, how);
  how.numerics.weights = weight_grid->scheme;
}

std::vector<SiteJudgement> replay_into(reports::Verdict& verdict, Obligations& obligations,
                                       const Trace& trace, const AnyModel& model,
                                       const JudgeOptions& options, const RowSet& rows) {
  const PreparedReplay prepared(trace, model, options, rows);
  const ResolvedNumerics& numerics = prepared.numerics;
  const ReplayPlan& plan = prepared.plan;
  Portion portion;
  if (options.shard) portion.nodes = nodes_of(*options.shard, plan.graph);
  if (options.sample) {
    portion.rows = options.sample->rows_of(trace.timeline);
    verdict.notes.push_back(
        fmt::format("--rows judged a sample of {} of the {} rows, with --seed {}",
                    portion.rows->size(), trace.timeline.size(), options.sample->seed));
  }
  obligations.open_tensors(plan, portion);
  std::vector<SiteJudgement> sites = replay(plan, portion);
  if (options.names_causes) {
    name_causes(plan, model.built_in(), sites);
    fail_explained_rows(plan, sites);
  }

  name_ranks(plan, sites);
  verdict.method = "replay";
  enter_origin_of_graph(verdict, obligations.ledger, plan, model);
  enter_origin_of_tensors(verdict, obligations.ledger, trace, options.filter, sites);
  for (const SiteJudgement& site : sites) {
    if (!site.remark.empty()) verdict.notes.push_back(site.remark);
  }
  verdict.products = prepared.how.compute.products->name();
  verdict.numerics = numerics.used;
  note_schemes(verdict, prepared);
  add_warnings(verdict, gain_warnings(plan, sites));
  if (numerics.numerics.cache.mixed) {
    verdict.notes.push_back(fmt::format("groups of tokens that were quantised and then read: {}",
                                        trace.timeline.quantizations().size()));
  }
  size_t spans = 0;
  for (size_t index = 0; index < plan.graph.size(); ++index) {
    spans += plan.span_start(index) && plan.unknown_op_behind(index).empty() &&
                     !plan.rows_to_judge(index).empty()
                 ? 1
                 : 0;
  }
  if (spans > 0) {
    verdict.notes.push_back(fmt::format(
        "sites judged across others that are missing or not chosen, which is less sharp: {}",
        spans));
  }
  suggest_sites(verdict, plan, sites);
  suspect_cached_prefix(verdict, plan, sites);
  note_other_sites(verdict, plan);
  const auto logits = trace.sites.find({sites::logits});
  if (logits != trace.sites.end() && logits->second.shape.cols() > model.vocab()) {
    verdict.notes.push_back(fmt::format(
        "logit columns from {} on are past the vocabulary and were ignored", model.vocab()));
  }
  return sites;
}

namespace {

std::optional<reports::Finding> wrong_input(const Trace& trace, const AnyModel& model,
                                            std::span<const Token> input, const InputCheck& fed) {
  std::optional<reports::Finding> finding = fed.wrong_token;
  Timeline due;
  for (const Token token : input)
    due.append({token, static_cast<int32_t>(due.size()), 0, trace.timeline[0].sequence});
  if (finding) explain_tokens(*finding, due, trace.timeline, model.bos());
  return finding;
}

reports::Verdict judge_by_replay(const Trace& trace, const AnyModel& model,
                                 const JudgeOptions& options, std::span<const Token> input) {
  reports::Verdict verdict = start_verdict(trace, &model);
  // Where the input is known, the trace was meant to start with it.
  const auto late = input.empty() && options.prompts.empty() ? trace.timeline.start_in_the_middle()
                                                             : std::nullopt;
  if (late && !options.allow_partial) {
    throw Error(
        "trace '{}': sequence {} starts at position {}, not 0; if it took over another node's "
        "cache, give that node's dump with --after, or --allow-partial to judge all but attention",
        trace.name, trace.timeline[*late].sequence, trace.timeline[*late].position);
  }
  verdict.shard = options.shard;
  if (verdict.shard && options.audits) verdict.shard->job = job_id(trace, model, options, input);
  Obligations obligations(trace, &model, options);
  if (late || !diverges_at_positions(verdict, trace, &model)) {
    const InputCheck fed = check_input(trace, input);
    const InputCheck prompts = check_prompts(trace, options.prompts);
    for (const std::string& gap : {prompts.gap, fed.gap}) {
      if (!gap.empty()) obligations.ledger.leave_gap(gap);
    }
    const auto sites =
        replay_into(verdict, obligations, trace, model, options, fed.before_difference);
    // What concerns the whole run is left to the shard that reads the logits anyway.
    std::optional<reports::Finding> token;
    if (!options.shard || options.shard->index == options.shard->count) {
      token = prompts.wrong_token;
      if (!token) token = wrong_choice(verdict, obligations.ledger, trace, model.vocab());
      if (!token) token = wrong_input(trace, model, input, fed);
    }
    conclude(verdict, &model, sites, token);
    obligations.enter(sites, verdict);
  }
  obligations.close(verdict);
  return verdict;
}

}  // namespace

reports::Verdict check(const Trace& trace, const AnyModel& model, const JudgeOptions& options,
                       std::span<const Token> input) {
  require_made_by(trace, model);
  reports::Verdict verdict = judge_by_replay(trace, model, options, input);
  excuse_moved_modules(verdict, trace, model, options, [&](const JudgeOptions& other) {
    return judge_by_replay(trace, model, other, input);
  });
  suggest_option(verdict, trace, resolve_qk_order(trace, options.qk_order, model.qk_order()),
                 options,
                 [&](const JudgeOptions& other) { return check(trace, model, other, input); });
  return verdict;
}

}  // namespace lockstep
