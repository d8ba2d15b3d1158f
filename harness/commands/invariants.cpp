#include "harness/commands/invariants.hpp"

#include "base/error.hpp"
#include "base/files.hpp"
#include "harness/commands/check.hpp"
#include "harness/commands/verify.hpp"
#include "harness/compare/compare.hpp"
#include "harness/judge/conclude.hpp"
#include "harness/language/token_causes.hpp"
#include "harness/run/effect.hpp"
#include "harness/run/open_trace.hpp"
#include "harness/run/record.hpp"
#include "reports/findings.hpp"

namespace lockstep {
namespace {

using reports::Verdict;

// Half of the tokens, then a longer wrong turn that is taken back, then the rest.
Job with_rollback(const Job& job, size_t vocab) {
  const std::span tokens(job.tokens);
  const size_t kept = tokens.size() / 2;
  Job turned{{}, 0, {0}};
  turned.add_rows(tokens.first(kept), 0);
  turned.add_rows(seeded_tokens(vocab, tokens.size() - kept + 1, 3), 0);
  turned.rewinds.push_back({1, 0, static_cast<int32_t>(kept)});
  turned.steps.push_back(0);
  turned.add_rows(tokens.subspan(kept), 0);
  return turned;
}

// Watches nothing, and keeps what each step returns.
struct Results final : Sink {
  bool wants(Site /*site*/) const override { return false; }
  void take(Site /*site*/, std::span<const float> /*values*/, size_t /*rows*/) override {}
  void take(Site /*site*/, std::span<const double> /*values*/, size_t /*rows*/) override {}
  void take_result(std::span<const float> logits) override {
    by_step.emplace_back(logits.begin(), logits.end());
  }

  std::vector<std::vector<float>> by_step;
};

class Checker {
 public:
  Checker(const AnyModel& model, const RunSpec& spec, Job job, const JudgeOptions& options)
      : model_(model),
        spec_(spec),
        job_(std::move(job)),
        options_(options),
        base_(record(spec_, job_, "base.h5")) {}

  Verdict run() {
    add("chunks", "in several steps", replayed(*base_));
    add("prefill", "as one step", rebatched(std::to_string(job_.rows())));
    add("decode", "one by one", rebatched("1"));
    add("repeat", "twice in a row", identical(spec_, job_));
    const bool takes_batches = !spec_.external || spec_.external->takes_batches;
    if (!takes_batches && options_.requires_batch_invariance)
      throw Error("--require-batch-invariance needs --batches with a --run command");
    if (takes_batches) run_batch_checks();
    if (!spec_.external) {
      run_session_checks();
    } else if (takes_batches) {
      add("reset", "after a reset", replayed(job_.with_reset_recorded(model_.vocab())));
    } else {
      notes_.emplace_back(
          "a --run command is asked for resets, rollbacks and sequences only with --batches");
    }
    std::ranges::copy(notes_, std::back_inserter(shown_.notes));
    shown_.candidate = describe_backend(*base_);
    shown_.invariants = std::move(invariants_);
    return std::move(shown_);
  }

 private:
  void run_batch_checks() {
    add("rollback", "after a rollback", replayed(with_rollback(job_, model_.vocab())));
    const auto crowded = record(spec_, job_.among_others(model_.vocab()));
    add("sequences", "batched with other sequences", check(*crowded, model_, options_));
    if (find_position_fault(crowded->timeline) || find_position_fault(base_->timeline)) return;
    // Kernels are chosen by the size of a batch, so a correct engine may well round differently.
    Verdict alike = equal_bits(*crowded);
    if (options_.requires_batch_invariance)
      return add("batch-invariance", "alone, and batched with other sequences", std::move(alike));
    notes_.push_back(
        alike.findings.empty()
            ? "batch invariance: a sequence's bits did not depend on its neighbours"
            : fmt::format(
                  "batch invariance: a sequence's bits depend on its neighbours, from {} on",
                  reports::name_of(alike.findings.front().place)));
  }

  void run_session_checks() {
    Job after_reset = job_;
    after_reset.follows_reset = true;
    Verdict reset = identical(spec_, after_reset);
    explain_after_reset(reset, model_, spec_, after_reset, options_);
    add("reset", "after a reset, and fresh", std::move(reset));
    RunSpec rethreaded = spec_;
    rethreaded.options.threads = spec_.options.threads == 1 ? 3 : 1;
    add("threads",
        fmt::format("with {} and {} threads", spec_.options.threads, rethreaded.options.threads),
        identical(rethreaded, job_));
    add("recording", "recorded and not", unrecorded());
    Job poisoned = job_;
    poisoned.poisons_cache = true;
    add("nan-slots", "with NaN in unused cache slots", identical(spec_, poisoned));
  }

  std::unique_ptr<Trace> record(const RunSpec& spec, const Job& job,
                                const char* name = "other.h5") const {
    const size_t longest = job.longest();
    const auto wants = [&](Site site) {
      if (site.layout() == SiteLayout::Keys) return options_.filter.records(site, longest);
      return site.name == SiteKind::Logits || options_.filter.trusts(site);
    };
    return capture(model_, spec, job, {scratch_.path() / name, wants});
  }

  void add(const char* name, const std::string& claim, Verdict verdict) {
    const bool fails = !verdict.findings.empty();
    invariants_.push_back({name, claim, verdict.method.empty() ? "replay" : verdict.method,
                           fails ? std::optional(verdict.findings.front()) : std::nullopt});
    shown_.add_weaknesses_of(verdict);
    if (invariants_.size() == 1 || (fails && shown_.findings.empty())) shown_ = std::move(verdict);
  }

  Verdict replayed(const Trace& trace) const { return check(trace, model_, options_, job_.tokens); }
  Verdict rebatched(const std::string& steps) const {
    return replayed(*record(spec_, plan_job(job_.tokens, 0, steps)));
  }
  Verdict replayed(const Job& job) const { return check(*record(spec_, job), model_, options_); }

  Verdict identical(const RunSpec& spec, const Job& job) const {
    const auto other = record(spec, job);
    if (other->timeline.size() != base_->timeline.size() ||
        sites_of(*other).shapes != sites_of(*base_).shapes) {
      throw Error("two runs of the same input recorded different rows or sites");
    }
    return equal_bits(*other);
  }

  // In the rows that both have.
  Verdict equal_bits(const Trace& other) const {
    Verdict verdict = start_verdict(other);
    verdict.method = "exact";
    const QkOrder order = model_.qk_order();
    const AlignedTrace expected(*base_, order, order);
    const AlignedTrace actual(other, order, order);
    const Pairing pairing(base_->timeline, other.timeline);
    std::optional<reports::Finding> other_token = pairing.token_difference;
    if (other_token) explain_tokens(*other_token, base_->timeline, other.timeline, {});
    conclude(verdict, other, compare({expected, actual, pairing}, options_.filter, Limits{}),
             other_token);
    name_model(verdict, model_);
    return verdict;
  }

  // Only the logits that each step returns can be seen without recording.
  Verdict unrecorded() const {
    Results results;
    lockstep::run(model_, spec_, job_, &results);
    const Site site{SiteKind::Logits};
    Tally tally(site, {0, model_.vocab()}, base_->timeline);
    const std::vector<double> no_error(model_.vocab());
    for (size_t step = 0, end = 0; step < job_.steps.size(); ++step) {
      end += job_.steps[step];
      const std::vector<double> actual(results.by_step[step].begin(), results.by_step[step].end());
      tally.add_row(end - 1, std::array{compare_elements(base_->read(site, {end - 1, end}).values,
                                                         actual, no_error)});
    }
    Verdict verdict = start_verdict(*base_);
    verdict.method = "exact";
    conclude(verdict, *base_, {tally.finish("exact")}, {});
    name_model(verdict, model_);
    return verdict;
  }

  const AnyModel& model_;
  const RunSpec& spec_;
  Job job_;
  const JudgeOptions& options_;
  ScratchFolder scratch_;
  std::unique_ptr<Trace> base_;
  std::vector<reports::Invariant> invariants_;
  std::vector<std::string> notes_;
  Verdict shown_;
};

}  // namespace

engine::SessionLimits invariant_limits(const RunSpec& spec, const Job& job,
                                       bool attention_weights) {
  Job crowded = job.forced(std::vector<Token>(job.rows())).among_others(1);
  crowded.poisons_cache = true;
  engine::SessionLimits limits = session_limits(spec, crowded, attention_weights);
  limits.step_rows =
      std::max(limits.step_rows, job.rows() + 1);  // the wrong turn before a rollback
  return limits;
}

Verdict check_invariants(const AnyModel& model, const RunSpec& spec, const Job& job,
                         const JudgeOptions& options) {
  if (spec.backend == BackendKind::Reference)
    throw Error("invariants are for an optimised backend; choose avx, cuda or auto");
  if (job.rows() < 2) throw Error("invariants need at least 2 tokens");
  require_within(options.filter, model);
  require_runnable(model, spec, job);
  Job fresh = job;
  fresh.follows_reset = false;
  const RunSpec chooser = spec.external ? RunSpec{} : spec;
  RunSpec strict = spec;
  if (strict.external) strict.external->must_keep_steps = true;
  return Checker(model, strict, fresh.forced(run(model, chooser, fresh, nullptr).tokens), options)
      .run();
}

}  // namespace lockstep
