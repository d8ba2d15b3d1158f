#include "harness/commands/golden.hpp"

#include "base/error.hpp"
#include "base/files.hpp"
#include "harness/commands/check.hpp"
#include "harness/compare/drift.hpp"
#include "harness/replay/drift_limits.hpp"
#include "harness/run/open_trace.hpp"
#include "harness/run/record.hpp"
#include "harness/trace/identity.hpp"
#include "harness/trace/writer.hpp"
#include "reports/findings.hpp"

namespace lockstep {
namespace {

RowSet rows_kept(Site site, size_t rows, const GoldenRecipe& recipe) {
  return RowSet({recipe.last_logits && site.name == SiteKind::Logits ? rows - 1 : 0, rows});
}

void require_finite(const Trace& trace) {
  for (const auto& [site, limits] : trace.drift) {
    for (size_t row = 0; row < limits.rows.end; ++row) {
      if (!std::isfinite(limits[row][0]))
        throw Error("the model's {} is not finite at position {}", site.path(), row);
    }
  }
}

std::string first_other_token(const Timeline& timeline, std::span<const Token> tokens) {
  for (size_t row = 0; row < std::min(timeline.size(), tokens.size()); ++row) {
    if (timeline[row].token != tokens[row])
      return fmt::format("id {} at position {} is now {}", timeline[row].token, row, tokens[row]);
  }
  return "";
}

std::string values_moved(const Trace& before, const Trace& after) {
  const QkOrder order = resolve_qk_order(after, {}, QkOrder::Halves);
  const AlignedTrace old_values(before, resolve_qk_order(before, {}, order), order);
  const AlignedTrace new_values(after, order, order);
  const Pairing pairing(before.timeline, after.timeline);
  const TracePair traces{old_values, new_values, pairing};
  std::vector<reports::Place> moved;
  for (const SiteJudgement& site : compare(traces, {}, Limits{})) {
    if (site.finding) moved.push_back(site.result.place);
  }
  if (moved.empty()) return "";
  reports::Verdict drift;
  measure_drift(traces, drift);
  return fmt::format("values moved at {} of {} sites, from {} on{}", moved.size(),
                     after.sites.size(), reports::name_of(moved.front()),
                     drift.logit_drift ? fmt::format(", and logits by up to {:.2g}",
                                                     drift.logit_drift->largest_difference)
                                       : "");
}

}  // namespace

void write_golden(const AnyModel& model, const Job& job, const GoldenRecipe& recipe,
                  const JudgeOptions& options, const std::filesystem::path& file) {
  require_within(recipe.filter, model);
  const ScratchFolder scratch(std::filesystem::absolute(file).parent_path());
  const reference::Graph graph = model.graph(job.rows());
  // An engine lists its chosen experts in any order, so such values cannot be held to stored ones.
  std::set<Site> unordered;
  for (const reference::Node& node : graph) {
    if (node.order_of || node.type.dtype == reference::Dtype::Integer) unordered.insert(node.site);
  }
  const auto wants = [&](Site site) {
    return recipe.filter.records(site, job.rows()) && !unordered.contains(site);
  };
  const Recording recording{scratch.path() / "exact.h5", wants};
  record_trace(model, RunSpec::of_reference(compute_for(options, model, job.rows())), job,
               recording);
  save_with_limits(recording.file, graph, recipe, options.threads, file);
}

void save_with_limits(const std::filesystem::path& exact, const reference::Graph& graph,
                      const GoldenRecipe& recipe, size_t threads,
                      const std::filesystem::path& file) {
  const auto trace = open_trace(exact);
  trace->drift = predict_drift(*trace, graph, threads);
  require_finite(*trace);
  TraceInfo info = trace->info;
  info.model = info.device = "";
  info.drift_classes = drift_class_names();
  save_trace(*trace, info, file, {.compressed = recipe.compressed},
             [&](Site site) { return rows_kept(site, trace->timeline.size(), recipe); });
}

std::string why_stale(const Trace& golden, const AnyModel& model, const Job& job,
                      const GoldenRecipe& recipe) {
  if (golden.drift.empty()) return "it is a trace without limits";
  if (golden.info.architecture_id != model.architecture_id()) {
    return fmt::format("the model's settings have changed ({})",
                       first_difference(golden.info.config, model.architecture()));
  }
  if (golden.info.weights_id != model.weights_id()) return "the model's weights have changed";
  if (golden.timeline.size() != job.rows())
    return fmt::format("it has {} tokens, and the input {}", golden.timeline.size(), job.rows());
  if (const std::string other = first_other_token(golden.timeline, job.tokens); !other.empty())
    return other;
  const KnownSites known = model.sites(job.rows());
  for (const Site site : known.order) {
    if (!site.name.is_built_in() && !golden.sites.contains(site) &&
        !recipe.filter.named_sites().contains(site.name))
      continue;
    const RowSet due =
        recipe.filter.records(site, job.rows()) ? rows_kept(site, job.rows(), recipe) : RowSet();
    if (golden.rows_of(site).runs() != due.runs())
      return fmt::format("what it keeps of {} is not what is asked for", site.path());
  }
  return "";
}

std::string what_moved(const Trace& before, const Trace& after) {
  if (before.info.architecture_id != after.info.architecture_id)
    return fmt::format("the model's settings changed ({})",
                       first_difference(before.info.config, after.info.config));
  std::vector<Token> tokens;
  for (const RowInfo& row : after.timeline.rows()) tokens.push_back(row.token);
  std::vector<std::string> changes = {first_other_token(before.timeline, tokens),
                                      values_moved(before, after)};
  if (before.info.weights_id != after.info.weights_id)
    changes.insert(changes.begin(), "the weights changed");
  if (before.timeline.size() != tokens.size())
    changes.push_back(fmt::format("{} tokens became {}", before.timeline.size(), tokens.size()));
  if (before.sites.size() != after.sites.size())
    changes.push_back(fmt::format("{} sites became {}", before.sites.size(), after.sites.size()));
  std::erase(changes, "");
  return changes.empty()
             ? "the values that both hold are the same; its limits, rows or provenance changed"
             : fmt::format("{}", fmt::join(changes, "; "));
}

}  // namespace lockstep
