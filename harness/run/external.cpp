#include "harness/run/external.hpp"

#include "base/child.hpp"
#include "base/error.hpp"
#include "base/files.hpp"
#include "base/progress.hpp"
#include "harness/run/open_trace.hpp"
#include "reports/wording.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

void run_command(const ExternalEngine& engine, std::vector<std::string> variables) {
  const auto end = Child(in_a_shell(engine.command, std::move(variables)), engine.folder)
                       .wait(engine.time_limit);
  if (!end) {
    throw Error("the --run command was stopped after {} s; --timeout gives it longer",
                engine.time_limit.count());
  }
  if (end->was_killed) throw Error("the --run command was killed by signal {}", end->status);
  if (end->status != 0)
    throw Error("the --run command failed with exit status {}; its own output, above, may say why",
                end->status);
}

std::vector<std::string> variables_of_batch(const Job& job, const fs::path& work) {
  std::vector<int32_t> sequences(job.rows());
  std::ranges::copy(job.sequences, sequences.begin());
  const fs::path file = fs::absolute(work / "sequences.txt");
  write_file(file, fmt::format("{}\n", fmt::join(sequences, ",")));
  std::vector<int32_t> rewinds;
  for (const Rewind& rewind : job.rewinds)
    rewinds.insert(rewinds.end(), {rewind.step, rewind.sequence, rewind.kept});
  return {fmt::format("LOCKSTEP_SEQUENCES_FILE={}", file.string()),
          fmt::format("LOCKSTEP_REWINDS={}", fmt::join(rewinds, ","))};
}

// An engine that ran them as one sequence, or never took tokens back, would pass by replay. It may
// order a step's rows as it likes.
void require_batch_as_asked(const Trace& trace, const Job& job) {
  using Row = std::tuple<int32_t, size_t, Token>;  // sequence, depth and id
  std::multiset<Row> asked;
  std::multiset<Row> made;
  std::map<int32_t, size_t> lengths;
  for (size_t step = 0, row = 0; step < job.steps.size(); ++step) {
    for (const Rewind& rewind : job.rewinds) {
      if (std::cmp_equal(rewind.step, step))
        lengths[rewind.sequence] = static_cast<size_t>(rewind.kept);
    }
    for (const size_t end = row + job.steps[step]; row < end; ++row)
      asked.emplace(job.sequence_of(row), lengths[job.sequence_of(row)]++, job.tokens[row]);
  }
  for (size_t row = 0; row < trace.timeline.size(); ++row)
    made.emplace(trace.timeline[row].sequence, trace.timeline.depth(row),
                 trace.timeline[row].token);
  if (made != asked)
    throw Error(
        "the dump does not have the rows that LOCKSTEP_SEQUENCES_FILE and LOCKSTEP_REWINDS asked "
        "for");
}

}  // namespace

fs::path ExternalEngine::make_dump(const AnyModel& model, const Job& job, const Numerics& numerics,
                                   const fs::path& work, std::vector<std::string> variables) const {
  const fs::path tokens = fs::absolute(work / "tokens.txt");
  fs::path dump = fs::absolute(work / "dump");
  write_file(tokens, fmt::format("{}\n", fmt::join(job.tokens, ",")));
  fs::create_directory(dump);
  variables.insert(variables.end(),
                   {fmt::format("LOCKSTEP_MODEL={}", fs::absolute(model.path()).string()),
                    fmt::format("LOCKSTEP_TOKENS_FILE={}", tokens.string()),
                    fmt::format("LOCKSTEP_STEPS={}", fmt::join(job.steps, ",")),
                    fmt::format("LOCKSTEP_PRECISION={}", info(numerics.precision).name),
                    fmt::format("LOCKSTEP_KV={}", numerics.cache.name()),
                    fmt::format("LOCKSTEP_ADAPTER={}", model.adapter_path().string()),
                    fmt::format("LOCKSTEP_DUMP={}", dump.string())});
  run_command(*this, std::move(variables));
  // Its exit status has told that it finished, even if it left without running its exit handlers.
  fs::remove(dump / writer_lock_file);
  if (fs::is_empty(dump))
    throw Error(
        "the --run command wrote nothing into LOCKSTEP_DUMP; have it write its tensors to that "
        "folder, or give --serve if it is a server");
  return dump;
}

std::unique_ptr<Trace> ExternalEngine::run(const AnyModel& model, const Job& job,
                                           const Numerics& numerics, const fs::path& work) const {
  const fs::path dump =
      make_dump(model, job, numerics, work,
                takes_batches ? variables_of_batch(job, work) : std::vector<std::string>());
  auto trace = concerning("the dump of the --run command", [&] {
    return open_dump_folder(
        dump, [&](const TraceInfo&, size_t longest) { return pairing.sites_of(model, longest); });
  });
  trace->name = "the dump of the --run command";
  trace = pair_up(std::move(trace), model, pairing);
  if (!model.takes_tokens()) return trace;  // the engine has chosen its own inputs
  if (const auto other = find_other_steps(*trace, job); other && must_keep_steps)
    throw Error("{}", *other);
  if (!job.is_plain()) require_batch_as_asked(*trace, job);
  return trace;
}

std::optional<std::string> find_other_steps(const Trace& trace, const Job& job) {
  const std::vector<size_t> made = trace.timeline.step_sizes();
  const auto [own, asked] = std::ranges::mismatch(made, job.steps);
  if (own == made.end() || asked == job.steps.end()) return std::nullopt;
  if (own + 1 == made.end() && *own < *asked) return std::nullopt;
  return fmt::format("the engine ran steps of {} where LOCKSTEP_STEPS asked for {}",
                     reports::step_sizes(made), reports::step_sizes(job.steps));
}

}  // namespace lockstep
