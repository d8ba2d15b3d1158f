#include "harness/judge/judge.hpp"

#include "base/error.hpp"
#include "harness/compare/drift.hpp"
#include "harness/judge/advice.hpp"
#include "harness/judge/by_limits.hpp"
#include "harness/judge/by_replay.hpp"
#include "harness/judge/by_replies.hpp"
#include "harness/judge/conclude.hpp"
#include "harness/judge/moved_modules.hpp"
#include "harness/judge/provenance.hpp"
#include "harness/language/prompts.hpp"
#include "harness/language/token_causes.hpp"
#include "harness/trace/identity.hpp"
#include "reports/wording.hpp"

namespace lockstep {
namespace {

class Judge {
 public:
  Judge(const reference::Graph& graph, const Trace& trace, const JudgeOptions& options)
      : graph_(graph),
        trace_(trace),
        options_(options),
        coverage_(graph, trace, options),
        verdict_(start_verdict(trace)) {
    verdict_.shard = options.shard;
    if (const auto& ignored = graph.origin.ignored_settings; !ignored.empty())
      verdict_.notes.push_back(fmt::format("the model was run without its unknown settings: {}",
                                           fmt::join(ignored, ", ")));
  }

  reports::Verdict run() && {
    if (!is_of_tokens(graph_)) {
      verdict_.is_of_tokens = false;
      finish(replay(trace_.all_rows()), {});
    } else if (const auto finding =
                   starts_late() ? std::nullopt : wrong_position(trace_.timeline)) {
      // After a wrong position, which keys a row should see would be a guess.
      verdict_.notes.emplace_back(
          "positions must count up from 0 in each sequence, unless a rewind is recorded");
      conclude(verdict_, trace_, {}, finding);
      coverage_.close(verdict_);
    } else if (options_.expected != nullptr) {
      judge_beside(*options_.expected);
    } else {
      judge_alone();
    }
    return std::move(verdict_);
  }

 private:
  // Where the input is known, the trace was meant to start with it.
  bool starts_late() const {
    const auto late = trace_.timeline.start_in_the_middle();
    if (!late || !options_.input.empty() || !options_.prompts.empty() ||
        options_.expected != nullptr)
      return false;
    if (options_.allow_partial) return true;
    throw Error(
        "trace '{}': sequence {} starts at position {}, not 0; if it took over another node's "
        "cache, give that node's dump with --after, or --allow-partial to judge all but attention",
        trace_.name, trace_.timeline[*late].sequence, trace_.timeline[*late].position);
  }

  std::vector<SiteJudgement> replay(const RowSet& rows) {
    return judge_by_replay(verdict_, coverage_, graph_, trace_, options_, rows);
  }

  // A wrong choice of the sampler comes first, as it would explain the difference.
  std::optional<reports::Finding> wrong_token(std::optional<reports::Finding> difference,
                                              const Timeline& due) {
    const size_t vocab =
        graph_.empty() ? setting_of(options_.expected->info.config, "vocab").value_or(SIZE_MAX)
                       : vocab_of(graph_);
    if (auto choice = wrong_choice(verdict_, coverage_.ledger, trace_, vocab)) return choice;
    if (difference) explain_tokens(*difference, due, trace_.timeline, options_.bos());
    return difference;
  }

  void judge_alone() {
    const InputCheck fed = check_input(trace_, options_.input);
    const InputCheck prompts = check_prompts(trace_, options_.prompts);
    for (const std::string& gap : {prompts.gap, fed.gap}) {
      if (!gap.empty()) coverage_.ledger.leave_gap(gap);
    }
    const std::vector<SiteJudgement> sites = replay(fed.before_difference);
    // What concerns the whole run is left to the shard that reads the logits anyway.
    if (options_.shard && options_.shard->index < options_.shard->count) return finish(sites, {});
    Timeline due;
    for (const Token token : options_.input)
      due.append({token, static_cast<int32_t>(due.size()), 0, trace_.timeline[0].sequence});
    finish(sites, prompts.wrong_token ? prompts.wrong_token : wrong_token(fed.wrong_token, due));
  }

  void judge_beside(const Trace& expected) {
    const Pairing pairing(expected.timeline, trace_.timeline);
    const QkOrder order = resolve_qk_order(trace_, options_.qk_order, graph_.qk_order);
    const AlignedTrace theirs(
        expected, resolve_qk_order(expected, {}, graph_.empty() ? order : graph_.qk_order), order);
    const AlignedTrace own(trace_, order, order);
    const TracePair traces{theirs, own, pairing, {options_.threads}};
    measure_drift(traces, verdict_);
    if (!options_.limits && have_other_weights(expected.info, trace_.info)) {
      verdict_.error =
          "nothing was judged: traces of different weights need --rtol, --atol or --exact";
      return;
    }
    const auto trust_rows = [&](size_t count, std::string_view which) {
      if (count > 0)
        coverage_.ledger.trust(fmt::format("{} that {}", reports::counted(count, "row"), which));
    };
    std::vector<SiteJudgement> sites;
    if (!graph_.empty() && !options_.limits && options_.replays) {
      sites = replay(pairing.before_difference);
    } else {
      sites = judge_by_limits(verdict_, traces, options_);
      enter_origin_of_tensors(verdict_, coverage_.ledger, trace_, options_.filter, sites);
      trust_rows(pairing.only_actual, "the expected trace lacks");
    }
    trust_rows(pairing.only_expected, "only the expected trace has");
    finish(sites, wrong_token(pairing.token_difference, expected.timeline));
  }

  void finish(const std::vector<SiteJudgement>& sites,
              const std::optional<reports::Finding>& token) {
    conclude(verdict_, trace_, sites, token);
    coverage_.enter(sites, verdict_);
    coverage_.close(verdict_);
  }

  const reference::Graph& graph_;
  const Trace& trace_;
  const JudgeOptions& options_;
  Coverage coverage_;
  reports::Verdict verdict_;
};

}  // namespace

reports::Verdict judge(const reference::Graph& graph, const Trace& trace,
                       const JudgeOptions& options) {
  if (trace.replies) return judge_by_replies(graph, trace, options);
  const auto judge_with = [&](const JudgeOptions& other) {
    return Judge(graph, trace, other).run();
  };
  const auto with_excuses = [&](const JudgeOptions& other) {
    reports::Verdict verdict = judge_with(other);
    if (verdict.method == "replay")
      excuse_moved_modules(verdict, trace, graph.origin, other, judge_with);
    return verdict;
  };
  reports::Verdict verdict = with_excuses(options);
  if (!options.limits)
    suggest_option(verdict, trace, resolve_qk_order(trace, options.qk_order, graph.qk_order),
                   options, with_excuses);
  return verdict;
}

}  // namespace lockstep
