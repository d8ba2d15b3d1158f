#include "harness/commands/replies.hpp"

#include "base/named.hpp"
#include "harness/commands/assumptions.hpp"
#include "harness/commands/check.hpp"

namespace lockstep {
namespace {

std::unique_ptr<Trace> trace_of(const servers::Interview& interview,
                                const std::vector<Reply>& replies, const AnyModel& model,
                                const JudgeOptions& options) {
  const auto source = [&replies](const std::function<void(Reply)>& take) {
    std::ranges::for_each(replies, take);
  };
  auto trace = concerning("the server's replies",
                          [&] { return trace_of_replies(interview.url, source, model.vocab()); });
  trace->info.engine = interview.server.engine;
  trace->replies->assumed = interview.assumed;
  assume_numerics(*trace, model, options, &interview);
  return trace;
}

// Those of the replies that have passed hold for the probes too.
void judge_probes(const servers::Interview& interview, const TraceInfo& info, const AnyModel& model,
                  JudgeOptions options, std::vector<reports::Finding>& findings) {
  options.names_causes = options.audits = false;
  for (const auto& [fault, prompt, replies] : interview.probes) {
    const auto trace = trace_of(interview, replies, model, options);
    trace->info = info;
    if (judge_by(model, *trace, options).findings.empty()) continue;
    findings.push_back(servers::finding_of(
        fault,
        fmt::format("its logprobs are right for other prompts, but not for {} with the model's ids",
                    prompt)));
    return;  // another tokenizer changes a chat too
  }
}

}  // namespace

void require_options_for_replies(const JudgeOptions& options) {
  if (options.filter != SiteFilter() || options.sample || options.shard || !options.prompts.empty())
    throw Error(
        "replies have only logits, so --layers, --sites, --rows, --shard and --prompts-file do not "
        "apply");
}

servers::Target with_numerics(servers::Target target, const JudgeOptions& options) {
  target.variables = {
      fmt::format("LOCKSTEP_PRECISION={}", options.precision ? info(*options.precision).name : ""),
      fmt::format("LOCKSTEP_KV={}", options.cache.value_or(""))};
  return target;
}

reports::Verdict check_replies(const std::filesystem::path& file, const AnyModel& model,
                               const JudgeOptions& options) {
  require_options_for_replies(options);
  const auto trace = open_replies(file, model.vocab());
  if (trace->info.precision.empty()) assume_numerics(*trace, model, options, nullptr);
  return judge_by(model, *trace, options);
}

reports::Verdict judge_interview(const servers::Interview& interview, const AnyModel& model,
                                 JudgeOptions options,
                                 const std::optional<std::filesystem::path>& out) {
  const auto trace = trace_of(interview, interview.replies, model, options);
  if (out) write_replies(*trace, *out / replies_file);
  // A precision that is stated for llama.cpp leaves it its kernels.
  if (interview.server.is_ggml && options.precision && options.profile == nullptr)
    options.profile = find_named(profiles(), "llama.cpp");
  options.names_causes = options.names_causes && !interview.miscount;
  options.audits = options.audits && interview.findings.empty();
  reports::Verdict verdict = judge_by(model, *trace, options);

  std::vector<reports::Finding> before = interview.findings;
  if (verdict.findings.empty()) {
    judge_probes(interview, trace->info, model, options, before);
  } else if (interview.miscount) {
    before.insert(before.begin(), *interview.miscount);
  } else if (!verdict.findings[0].cause && !interview.fault_of_prompts.empty()) {
    verdict.findings[0].candidates.emplace_back(interview.fault_of_prompts);
  }
  verdict.findings.insert(verdict.findings.begin(), before.begin(), before.end());
  if (!before.empty()) {
    verdict.outcome = reports::Outcome::Diverged;
    verdict.sees.reset();
  }
  verdict.trusted.insert(verdict.trusted.end(), interview.trusted.begin(), interview.trusted.end());
  if (out) verdict.notes.push_back(fmt::format("{} is in {}", replies_file, out->string()));
  return verdict;
}

}  // namespace lockstep
