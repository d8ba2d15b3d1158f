#include "harness/commands/bisect/sweep.hpp"

#include <numeric>

#include "base/error.hpp"
#include "base/files.hpp"
#include "base/progress.hpp"
#include "harness/commands/bisect/bisect.hpp"
#include "harness/commands/check.hpp"
#include "harness/commands/verify.hpp"
#include "harness/judge/conclude.hpp"
#include "harness/run/effect.hpp"
#include "harness/run/record.hpp"
#include "reports/wording.hpp"

namespace lockstep {
namespace {

constexpr size_t default_max_tokens = 520;
constexpr size_t most_max_tokens = size_t{1} << 20;

std::set<size_t> sizes_up_to(size_t most, size_t window) {
  constexpr size_t largest_small_size = 9;
  std::set<size_t> sizes;
  for (size_t size = 1; size <= largest_small_size; ++size) sizes.insert(size);
  for (size_t power = 2; power - 1 <= most; power *= 2) sizes.insert({power - 1, power, power + 1});
  if (window > 1) sizes.insert({window - 1, window, window + 1});
  sizes.erase(sizes.upper_bound(most), sizes.end());
  return sizes;
}

Job seeded_job(size_t vocab, std::vector<size_t> steps, uint64_t seed) {
  std::erase(steps, 0);
  return {seeded_tokens(vocab, std::reduce(steps.begin(), steps.end()), seed), 0, steps};
}

// The steps in which the verdict's first site is wrong.
void add_failures(const reports::Verdict& verdict, const Job& job, const std::string& model,
                  std::vector<reports::SweepFailure>& failures) {
  const reports::Finding& first = verdict.findings.front();
  const auto position = static_cast<size_t>(std::max(first.position, 0));
  std::vector<reports::Stretch> wrong = {{position, position}};
  if (first.pattern && !first.pattern->positions.empty()) wrong = first.pattern->positions;
  size_t end = 0;
  for (const size_t rows : job.steps) {
    end += rows;
    const auto overlaps = [&](reports::Stretch some) {
      return some.first < end && some.last >= end - rows;
    };
    if (std::ranges::any_of(wrong, overlaps)) failures.push_back({model, rows, end});
  }
}

}  // namespace

SweepPlan::SweepPlan(const AnyModel& model, std::optional<size_t> max_tokens) {
  if (max_tokens && (*max_tokens == 0 || *max_tokens > most_max_tokens))
    throw Error("a sweep's most tokens must be 1 to {}", most_max_tokens);
  const size_t context = model.context() == 0 ? SIZE_MAX : model.context();
  const size_t most = max_tokens.value_or(std::min(default_max_tokens, context));
  size_t window = 0;
  for (const reference::Node& node : model.graph(most)) {
    if (const auto* shape = reference::attention_shape(node.op))
      window = std::max({window, shape->window, shape->chunk});
  }
  std::set<size_t> chosen = sizes_up_to(most, window);
  if (window >= most && window < context) {
    if (max_tokens) {
      notes.push_back(fmt::format("the model's window of {} was not crossed", window));
    } else {
      chosen.insert({window - 1, window, window + 1});
    }
  }
  sizes.assign(chosen.begin(), chosen.end());

  // Each size as a prefill, then on top of that cache, then one decoded row, as far as they fit.
  for (const size_t size : sizes) {
    const size_t second = 2 * size <= most ? size : 0;
    const size_t last = size + second < most ? 1 : 0;
    jobs.push_back(seeded_job(model.vocab(), {size, second, last}, size));
  }
  // Decode has kernels of its own, so one job ends a single row at each length.
  std::vector<size_t> steps;
  size_t length = 0;
  for (const size_t size : sizes)
    steps.insert(steps.end(), {size - 1 - std::exchange(length, size), 1});
  jobs.push_back(seeded_job(model.vocab(), steps, 0));
  std::ranges::stable_sort(jobs, {}, &Job::rows);
}

engine::SessionLimits SweepPlan::limits(const RunSpec& spec) const {
  engine::SessionLimits limits = session_limits(spec, jobs.back(), false);
  limits.step_rows = sizes.back();
  return limits;
}

std::span<const std::string_view> sweep_recipes() {
  static constexpr auto recipes = std::to_array<std::string_view>({
      "--layers 2 --hidden 53 --ffn 77 --heads 3 --kv-heads 3 --head-dim 18 --vocab 301",
      "--layers 1 --hidden 97 --ffn 131 --heads 7 --kv-heads 1 --head-dim 34 --vocab 263 --type "
      "f16",
      "--layers 1 --hidden 33 --ffn 257 --heads 6 --kv-heads 2 --head-dim 80 --vocab 97 --type "
      "bf16",
      "--layers 1 --hidden 96 --ffn 160 --heads 5 --kv-heads 1 --head-dim 96 --vocab 129 --type "
      "q8_0",
      "--layers 1 --hidden 160 --ffn 288 --heads 4 --kv-heads 2 --head-dim 128 --vocab 65 --type "
      "q4_0",
  });
  return recipes;
}

void Sweep::run(const AnyModel& model, const std::string& name, RunSpec spec,
                const SweepPlan& plan) {
  if (spec.backend == BackendKind::Reference)
    throw Error("a sweep holds an optimised backend to the reference; choose avx, cuda or auto");
  require_within(options_.filter, model);
  spec.faults_must_show = false;  // in a small job they may not
  if (spec.external) spec.external->must_keep_steps = true;
  require_runnable(model, spec, plan.jobs.front());
  // The jobs are short one by one, but not together.
  JudgeOptions options = options_;
  options.products =
      compute_for(options, model, plan.jobs.size() * plan.jobs.back().rows()).products;

  sweep_.models.push_back(name);
  sweep_.sizes.insert(plan.sizes.begin(), plan.sizes.end());
  notes_.insert(plan.notes.begin(), plan.notes.end());
  std::vector<Job> jobs = plan.jobs;
  if (spec.external && spec.external->takes_batches) {
    for (const Job& job : plan.jobs) jobs.push_back(job.among_others(model.vocab()));
  }
  const ScratchFolder scratch;
  Progress progress(fmt::format("sweeping model {}", sweep_.models.size()));
  for (const Job& job : jobs) {
    progress.update(static_cast<double>(&job - jobs.data()) / static_cast<double>(jobs.size()));
    const bool has_diverged = !shown_.findings.empty();
    // Only the first failure is explained.
    options.names_causes =
        options_.names_causes && (!has_diverged || shown_.findings.front().is_pooled);
    reports::Verdict verdict =
        concerning(fmt::format("in steps of {}", reports::step_sizes(job.steps)), [&] {
          const auto wants = [&](Site site) { return options.filter.records(site, job.rows()); };
          const auto trace = capture(model, spec, job, {scratch.path() / candidate_file, wants});
          reports::Verdict judged =
              check(*trace, model, options, job.is_plain() ? job.tokens : std::vector<Token>());
          judged.candidate = describe_backend(*trace);
          return judged;
        });
    ++sweep_.runs;
    sweep_.rows += verdict.judged_rows.value_or(0);
    const bool fails = !verdict.findings.empty();
    if (fails && job.is_plain()) add_failures(verdict, job, name, sweep_.failures);
    if (fails && !job.is_plain())
      notes_.insert(fmt::format("three sequences together diverge in steps of {}",
                                reports::step_sizes(job.steps)));
    if (has_diverged) continue;
    verdict.add_weaknesses_of(shown_);
    if (warnings_.empty()) warnings_.insert(verdict.warnings.begin(), verdict.warnings.end());
    shown_ = fails && job.is_plain() ? bisect_with(shrink_steps, model, spec, job, options)
                                     : std::move(verdict);
    shown_.model = name;
    if (fails && shown_.findings.empty())
      throw Error("a divergence in steps of {} did not happen again; try `invariants`",
                  reports::step_sizes(job.steps));
  }
}

reports::Verdict Sweep::finish() && {
  shown_.notes.insert(shown_.notes.end(), notes_.begin(), notes_.end());
  if (shown_.findings.empty()) shown_.warnings.assign(warnings_.begin(), warnings_.end());
  if (shown_.findings.empty() && !shown_.injected.empty())
    shown_.warnings.emplace_back(planted_fault_unseen);
  shown_.sweep = std::move(sweep_);
  return std::move(shown_);
}

}  // namespace lockstep
