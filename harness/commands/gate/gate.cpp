#include "harness/commands/gate/gate.hpp"

#include <numeric>

#include "base/error.hpp"
#include "base/files.hpp"
#include "base/progress.hpp"
#include "cuda/backend.hpp"
#include "harness/commands/gate/case_runner.hpp"
#include "harness/run/open_trace.hpp"
#include "model/hub_cache.hpp"
#include "reports/gate.hpp"

namespace lockstep::gate {
namespace {

namespace fs = std::filesystem;

// Dealt out by backend, so that each shard gets its share of the slow ones and of any that skip.
std::vector<size_t> cases_of_shard(const Manifest& manifest, const Options& options) {
  if (options.shards > manifest.cases.size())
    throw Error("{} shards are too many for {} cases", options.shards, manifest.cases.size());
  std::vector<size_t> dealt(manifest.cases.size());
  std::iota(dealt.begin(), dealt.end(), 0);
  std::ranges::stable_sort(dealt, {}, [&](size_t index) { return manifest.cases[index].backend; });
  std::vector<size_t> own;
  for (size_t i = options.shard - 1; i < dealt.size(); i += options.shards) own.push_back(dealt[i]);
  std::ranges::sort(own);
  return own;
}

class Runner {
 public:
  Runner(const Manifest& manifest, const Options& options)
      : folder_(fs::absolute(manifest.file).parent_path()), options_(options) {}

  reports::GateCase run(Case one, std::vector<std::string>& updates) {
    one.judging.threads = options_.threads;
    reports::GateCase result{one.name, false, one.allows.skipped, {}};
    try {
      result.verdict.error = why_skipped(one);
      result.is_skipped = !result.verdict.error.empty();
      if (options_.updates && one.golden && has_model(one) &&
          updated_.insert(one.golden->file).second) {
        const std::string moved = update_golden(one, model_of(one));
        updates.push_back(
            fmt::format("{}: {}", one.golden->file.lexically_proximate(folder_).string(), moved));
      }
      if (!result.is_skipped)
        result.verdict =
            needs_no_graph(one) ? run_by_golden(one) : run_case(one, model_of(one), folder_);
    } catch (const std::exception& error) {
      throw_if_interrupted();
      result.is_skipped = false;
      result.verdict.error = error.what();
    }
    if (result.verdict.outcome == reports::Outcome::Pass) {
      for (reports::SiteResult& site : result.verdict.sites) site.detail.reset();
    }
    return result;
  }

  bool skips(const Case& one) const { return !why_skipped(one).empty(); }

 private:
  // None if the model is absent, or seeded.
  std::optional<fs::path> path_of(const ModelSource& source) const {
    if (source.location.empty()) return {};
    if (fs::exists(folder_ / source.location)) return folder_ / source.location;
    try {
      return find_in_hub_cache(source.location);
    } catch (const Error&) {
      return {};
    }
  }

  bool has_model(const Case& one) const { return one.model.location.empty() || path_of(one.model); }

  static bool needs_no_graph(const Case& one) {
    return !one.replays && one.command && !one.model.location.empty() &&
           fs::exists(one.golden->file) && !one.allows.stale_golden;
  }

  static SpecOptions spec_of(const Case& one) {
    SpecOptions spec = one.model.spec;
    spec.files.allows_unknown_settings = one.allows.unknown_settings;
    return spec;
  }

  reports::Verdict run_by_golden(Case one) const {
    const auto golden = open_trace(one.golden->file);
    const AnyModel model(path_of(one.model).value_or(folder_ / one.model.location), spec_of(one),
                         *golden);
    if (has_model(one)) return run_case(one, model, folder_);
    if (one.input.prompt) {  // there is no tokenizer
      one.input.prompt.reset();
      for (size_t row = 0; row + one.input.generated < golden->timeline.size(); ++row)
        one.input.tokens.push_back(golden->timeline[row].token);
    }
    reports::Verdict verdict = run_case(one, model, folder_);
    verdict.notes.emplace_back(
        "the model is absent, so the golden was taken to be of it, and of any prompt");
    return verdict;
  }

  std::string why_skipped(const Case& one) const {
    if (!has_model(one) && !needs_no_graph(one))
      return fmt::format("there is no model at '{}', nor in the Hugging Face cache",
                         (folder_ / one.model.location).string());
    return !one.command && !one.server && one.backend == "cuda" && !cuda::available()
               ? "the cuda backend is not available: " + cuda::why_unavailable()
               : "";
  }

  const AnyModel& model_of(const Case& one) {
    const ModelSource& source = one.model;
    if (model_ && model_name_ == source.name && !one.allows.unknown_settings && !was_lenient_)
      return *model_;
    model_.reset();
    scratch_.emplace();
    model_name_ = source.name;
    was_lenient_ = one.allows.unknown_settings;
    if (const auto path = path_of(source)) return model_.emplace(*path, spec_of(one));
    return model_.emplace(concerning(fmt::format("model '{}'", source.name), [&] {
      return options_.make_model(source.recipe, scratch_->path());
    }));
  }

  fs::path folder_;
  const Options& options_;
  std::set<fs::path> updated_;
  std::optional<ScratchFolder> scratch_;
  std::optional<AnyModel> model_;  // the latest
  bool was_lenient_ = false;
  std::string model_name_;
};

}  // namespace

reports::Verdict run(const Manifest& manifest, const Options& options) {
  reports::Gate gate{
      manifest.file.filename().string(), manifest.id, options.shard, options.shards, {}, {}};
  const std::vector<size_t> own = cases_of_shard(manifest, options);
  Runner runner(manifest, options);
  Progress progress("running the gate");
  for (const size_t index : own) {
    progress.update(static_cast<double>(gate.cases.size()) / static_cast<double>(own.size()));
    gate.cases.push_back(runner.run(manifest.cases[index], gate.updates));
  }
  const bool others_judge =
      options.shards > 1 &&
      std::ranges::any_of(manifest.cases, [&](const Case& one) { return !runner.skips(one); });
  return reports::sum_up(std::move(gate), others_judge);
}

}  // namespace lockstep::gate
