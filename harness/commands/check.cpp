#include "harness/commands/check.hpp"

#include "engine/model/error.hpp"
#include "harness/commands/advice.hpp"
#include "harness/commands/conclude.hpp"
#include "harness/commands/coverage.hpp"
#include "harness/compare/pairing.hpp"
#include "harness/diagnosis/diagnoser.hpp"
#include "harness/replay/gain_warnings.hpp"
#include "harness/trace/identity.hpp"
#include "reference/families/decoder.hpp"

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
  for (const SiteJudgement& one : std::span(sites.begin(), first)) {
    if (one.result.status != reports::SiteStatus::Missing || plan.index_of(one.site) < start)
      continue;
    inside.push_back(one.site.name.text());
    if (one.site.layer != no_layer) layers.insert(one.site.layer);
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

}  // namespace

void require_made_by(const Trace& trace, const Model& model) {
  const TraceInfo& info = trace.info;
  if (!info.architecture_id.empty() && info.architecture_id != architecture_id(model.config())) {
    throw Error("trace '{}' is of a different model than '{}': another architecture ({})",
                trace.name, model.path().string(),
                first_difference(info.config, describe_architecture(model.config())));
  }
  if (!info.weights_id.empty() && info.weights_id != weights_id(model)) {
    throw Error("trace '{}' is of a different model than '{}': other weights", trace.name,
                model.path().string());
  }
}

PreparedReplay::PreparedReplay(const Trace& trace, const Model& model, const JudgeOptions& options,
                               const RowSet& rows)
    : numerics(resolve_numerics(trace, options)),
      aligned(trace, resolve_qk_order(trace, options.qk_order, model.qk_order()), model.qk_order()),
      how{options.filter, rows, numerics.numerics,
          options.compute_for(model, trace.timeline.size())},
      plan(aligned, reference::build_graph(model), how) {
  options.filter.require_layers_within(model.config().layers);
  std::vector<Token> tokens;
  for (const RowInfo& row : trace.timeline.rows()) tokens.push_back(row.token);
  concerning(fmt::format("trace '{}'", trace.name), [&] { model.require_known(tokens); });
  numerics.numerics.cache.validate(model.config());
}

std::vector<SiteJudgement> replay_into(reports::Verdict& verdict, const Trace& trace,
                                       const Model& model, const JudgeOptions& options,
                                       const RowSet& rows) {
  const PreparedReplay prepared(trace, model, options, rows);
  const ResolvedNumerics& numerics = prepared.numerics;
  std::vector<SiteJudgement> sites = replay(prepared.plan);
  if (options.names_causes) {
    name_causes(prepared.plan, model, sites);
    fail_explained_rows(prepared.plan, sites);
  }

  verdict.method = "replay";
  verdict.products = prepared.how.compute.products->name();
  verdict.numerics = numerics.used;
  add_warnings(verdict, gain_warnings(prepared.plan, sites));
  if (numerics.numerics.cache.mixed) {
    verdict.notes.push_back(fmt::format("groups of tokens that were quantised and then read: {}",
                                        trace.timeline.quantizations().size()));
  }
  const auto spans = std::ranges::count_if(
      sites, [](const SiteJudgement& site) { return site.span_start.has_value(); });
  if (spans > 0) {
    verdict.notes.push_back(fmt::format(
        "sites judged across others that are missing or not chosen, which is less sharp: {}",
        spans));
  }
  suggest_sites(verdict, prepared.plan, sites);
  const auto logits = trace.sites.find({sites::logits});
  if (logits != trace.sites.end() && logits->second.shape.cols() > model.config().vocab) {
    verdict.notes.push_back(fmt::format(
        "logit columns from {} on are past the vocabulary and were ignored", model.config().vocab));
  }
  return sites;
}

reports::Verdict check(const Trace& trace, const Model& model, const JudgeOptions& options,
                       std::span<const Token> input) {
  require_made_by(trace, model);
  Timeline given;
  for (const Token token : input) {
    given.append({token, static_cast<int32_t>(given.size()), 0, trace.timeline[0].sequence});
  }
  const Pairing pairing(given, trace.timeline);

  reports::Verdict verdict = start_verdict(trace, &model);
  if (diverges_at_positions(verdict, trace, &model)) return verdict;
  const auto sites = replay_into(verdict, trace, model, options, pairing.before_difference);
  conclude(verdict, &model, sites,
           wrong_token(verdict, trace, given, pairing, &model, model.config().vocab));
  if (pairing.only_expected > 0 && verdict.findings.empty() && !options.allow_partial) {
    throw Error("trace '{}' lacks the last {} of the input's {} tokens; {}", trace.name,
                pairing.only_expected, input.size(), options.excuse_for_gaps);
  }
  require_coverage(verdict, trace, &model, options);
  suggest_option(verdict, trace, resolve_qk_order(trace, options.qk_order, model.qk_order()),
                 options,
                 [&](const JudgeOptions& other) { return check(trace, model, other, input); });
  return verdict;
}

}  // namespace lockstep
