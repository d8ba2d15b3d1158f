#include "harness/commands/verify_calls.hpp"

#include <fmt/ranges.h>

#include "base/error.hpp"
#include "harness/commands/check.hpp"
#include "harness/run/open_trace.hpp"

namespace lockstep {
namespace {

std::string variable_of_files(std::string_view name, std::vector<std::string> files) {
  for (std::string& file : files) {
    if (!std::filesystem::exists(file)) throw Error("there is no file '{}'", file);
    file = std::filesystem::absolute(file);
  }
  return fmt::format("{}={}", name, fmt::join(files, "\n"));
}

}  // namespace

reports::Verdict verify_calls(const AnyModel& model, const SpecOptions& spec,
                              const RunSpec& candidate, const CallInputs& inputs,
                              const JudgeOptions& options) {
  if (!candidate.external)
    throw Error("the avx and cuda backends run only decoders of text, so give your own engine");
  const ExternalEngine& engine = *candidate.external;
  const ScratchFolder work;
  Job job;
  job.tokens = inputs.tokens;
  const std::filesystem::path dump =
      engine.make_dump(model, job, candidate.numerics(), work.path(),
                       {variable_of_files("LOCKSTEP_IMAGES", inputs.files.images),
                        variable_of_files("LOCKSTEP_AUDIO", inputs.files.audio),
                        "LOCKSTEP_PROMPT=" + inputs.prompt.value_or("")});
  const std::optional<DumpOfCalls> calls = as_dump_of_calls(dump, model.path(), spec);
  if (!calls) throw Error("the dump of the --run command has none of the model's inputs by name");
  const AnyModel described(calls->model, calls->with_graph(spec));
  auto trace = open_trace(calls->joined(), [&](const TraceInfo&, size_t tokens) {
    return engine.pairing.sites_of(described, tokens);
  });
  trace->name = "the dump of the --run command";
  trace = pair_up(std::move(trace), described, engine.pairing);
  reports::Verdict verdict = check(*trace, described, options);
  if (inputs.prompt || !inputs.tokens.empty())
    verdict.trusted.emplace_back("that the engine ran the given text");
  judge_preprocessing(*calls, *trace, inputs.files, spec.trusts_remote_code, verdict);
  return verdict;
}

}  // namespace lockstep
