#include "harness/commands/diff.hpp"

#include "base/error.hpp"
#include "harness/commands/check.hpp"
#include "harness/judge/by_replay.hpp"
#include "harness/judge/judge.hpp"
#include "harness/trace/identity.hpp"

namespace lockstep {
namespace {

// Returns whether the weights differ, which the options may allow.
bool require_same_model(const Trace& expected, const Trace& actual, const DiffOptions& options) {
  if (!expected.info.architecture_id.empty() && !actual.info.architecture_id.empty() &&
      expected.info.architecture_id != actual.info.architecture_id) {
    throw Error("the traces are of different models: another architecture ({})",
                first_difference(expected.info.config, actual.info.config));
  }
  const bool other_weights = have_other_weights(expected.info, actual.info);
  if (other_weights && !options.allow_different_weights) {
    throw Error(
        "the traces are of different models: other weights; --allow-different-weights compares "
        "them anyway");
  }
  return other_weights;
}

void require_complete(const Trace& expected, const Trace& actual, const Pairing& pairing,
                      const SiteFilter& filter) {
  const auto refuse = [&](const std::string& what) {
    throw Error("'{}' lacks {} that '{}' has; --sites, --layers or --allow-partial excuses that",
                actual.name, what, expected.name);
  };
  // A wrong token or position explains missing rows, and is the better news.
  if (pairing.only_expected > 0 && !pairing.token_difference &&
      !find_position_fault(actual.timeline)) {
    throw Error("'{}' lacks {} of the {} rows of '{}'; --allow-partial excuses that", actual.name,
                pairing.only_expected, expected.timeline.size(), expected.name);
  }
  for (const auto& [site, stored] : expected.sites) {
    if (!filter.judges(site) || site.layout() == SiteLayout::Keys) continue;
    const RowSet held = actual.rows_of(site);
    const bool is_optional = !site.name.is_built_in() && !filter.named_sites().contains(site.name);
    if (held.empty() && is_optional) continue;
    if (held.empty()) refuse(fmt::format("the site '{}'", site.path()));
    for (const auto& [expected_row, row] : pairing.comparable) {
      if (!stored.rows.contains(expected_row) || held.contains(row)) continue;
      // Most engines carry only the last row on to the logits.
      if (site.name.follows_layers() && !actual.timeline.is_last(row)) continue;
      refuse(fmt::format("the row of '{}' at position {}", site.path(),
                         actual.timeline[row].position));
    }
  }
}

// The model that either trace records, if it is still where it was and still the same.
std::unique_ptr<AnyModel> find_recorded_model(const Trace& expected, const Trace& actual,
                                              const SpecOptions& how, std::string& why_not) {
  for (const Trace* trace : {&actual, &expected}) {
    if (trace->info.model.empty()) continue;
    try {
      auto model = std::make_unique<AnyModel>(trace->info.model, how);
      require_made_by(*trace, *model);
      model->sites(actual.timeline.longest());  // which fails here if its graph is not to be had
      return model;
    } catch (const Error& error) {
      why_not = error.what();
    }
  }
  return nullptr;
}

void require_sound(const Trace& expected, const AnyModel& model, const JudgeOptions& stated) {
  JudgeOptions options;
  options.filter = stated.filter;
  options.allow_partial = stated.allow_partial;
  options.audits = false;
  options.threads = stated.threads;
  options.products = compute_for(stated, model, expected.timeline.size()).products;
  const PreparedReplay prepared(graph_of(model, expected), expected, options, expected.all_rows());
  for (const SiteJudgement& site : replay(prepared.plan)) {
    if (!site.finding) continue;
    throw Error(
        "the expected trace '{}' itself fails replay at {}, position {}; are the traces in the "
        "right order?",
        expected.name, site.result.place.path(), site.finding->position);
  }
}

}  // namespace

reports::Verdict diff(const Trace& expected, const Trace& actual, const DiffOptions& options) {
  const bool other_weights = require_same_model(expected, actual, options);
  if (const auto fault = find_position_fault(expected.timeline)) {
    throw Error("the expected trace '{}' has position {} where {} is due", expected.name,
                fault->actual, fault->expected);
  }
  if (const auto layers = setting_of(expected.info.config, "layers"))
    options.judge.filter.require_layers_within(*layers);

  if (options.model == nullptr) options.judge.filter.require_names_among(expected.sites_in_order());
  std::string why_no_model;
  const auto recorded =
      options.model == nullptr && !options.is_of_calls
          ? find_recorded_model(expected, actual, options.recorded_model, why_no_model)
          : nullptr;
  const AnyModel* model = options.model != nullptr ? options.model : recorded.get();
  const Pairing pairing(expected.timeline, actual.timeline);
  if (!options.judge.allow_partial && !options.judge.allows_missing_sites)
    require_complete(expected, actual, pairing, options.judge.filter);
  if (options.model != nullptr && !other_weights) {
    require_made_by(expected, *model);
    require_made_by(actual, *model);
  }

  JudgeOptions how = options.judge;
  how.expected = &expected;
  const QkOrder fallback = model != nullptr ? model->qk_order() : QkOrder::Halves;
  how.qk_order = resolve_qk_order(
      actual, how.qk_order,
      options.model != nullptr ? fallback : resolve_qk_order(expected, {}, fallback));
  const bool may_replay = how.replays && !how.limits && !other_weights;
  if (model == nullptr) {
    reports::Verdict verdict = judge({}, actual, how);
    verdict.is_of_tokens = !options.is_of_calls;
    if (may_replay && !why_no_model.empty()) verdict.notes.push_back("no replay: " + why_no_model);
    return verdict;
  }
  // A golden comes from the reference, and may keep too few sites for replay to be quick.
  if (may_replay && expected.drift.empty()) require_sound(expected, *model, how);
  return judge_by(*model, actual, how);
}

}  // namespace lockstep
