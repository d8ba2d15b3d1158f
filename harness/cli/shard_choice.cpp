#include "harness/cli/shard_choice.hpp"

#include <cstdlib>

#include "base/error.hpp"
#include "base/text.hpp"
#include "harness/cli/output.hpp"

namespace lockstep::cli {
namespace {

struct Launcher {
  const char* rank;
  const char* size;
  const char* first_rank = nullptr;  // if it is not 0
};

// mpirun may run within a Slurm job, and srun within a task of an array, so the innermost is first.
constexpr auto launchers = std::to_array<Launcher>({
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
    {"PMI_RANK", "PMI_SIZE"},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
    {"SLURM_ARRAY_TASK_ID", "SLURM_ARRAY_TASK_COUNT", "SLURM_ARRAY_TASK_MIN"},
});

std::optional<size_t> count_in(const char* variable) {
  const char* text = variable != nullptr ? std::getenv(variable) : nullptr;
  return text != nullptr ? std::optional(parse_count(text, variable)) : std::nullopt;
}

reports::Shard from_launcher() {
  std::optional<reports::Shard> found;
  for (const Launcher& launcher : launchers) {
    const auto rank = count_in(launcher.rank);
    const auto size = count_in(launcher.size);
    if (rank && size && (!found || found->count == 1))
      found = {*rank - count_in(launcher.first_rank).value_or(0) + 1, *size};
  }
  if (!found) throw Error("--shard auto needs mpirun, srun or a Slurm array; else give I/N");
  return *found;
}

reports::Shard as_typed(const std::string& text) {
  const std::vector<std::string_view> parts = split(text, "/");
  if (parts.size() != 2) throw Error("--shard takes I/N, such as 2/4, or auto");
  return {parse_count(parts[0], "shard"), parse_count(parts[1], "number of shards")};
}

}  // namespace

reports::Shard parse_shard(const std::string& text) {
  reports::Shard shard = text == "auto" ? from_launcher() : as_typed(text);
  if (shard.count > reports::most_shards)
    throw Error("there may be at most {} shards", reports::most_shards);
  if (shard.index == 0 || shard.index > shard.count)
    throw Error("shards count from 1 to {}, so there is no shard {}", shard.count, shard.index);
  return shard;
}

void give_reports_their_shard(Arguments& arguments) {
  if (!arguments.shard) return;
  const reports::Shard shard = parse_shard(*arguments.shard);
  std::string shared;
  for (const ReportFormat& format : report_formats()) {
    std::optional<std::string>& target = arguments.*format.target;
    if (!target || target == "-") continue;
    const std::string own = replace_all(*target, "{shard}", std::to_string(shard.index));
    if (std::exchange(*target, own) == own) shared = own;
  }
  if (!shared.empty() && arguments.shard == "auto" && shard.count > 1)
    throw Error("every shard would write '{}'; put {{shard}} in its name", shared);
}

}  // namespace lockstep::cli
