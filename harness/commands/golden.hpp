#pragma once

#include "harness/judge/options.hpp"
#include "harness/models/any_model.hpp"
#include "harness/run/job.hpp"

namespace lockstep {

// What a golden keeps.
struct GoldenRecipe {
  SiteFilter filter = {};
  bool last_logits = false;  // only the last row's
  bool compressed = false;

  bool operator==(const GoldenRecipe&) const = default;
};

// The reference's trace of the job, with drift limits and nothing that depends on where or when it
// was made. Only the threads and products of `options` count.
void write_golden(const AnyModel& model, const Job& job, const GoldenRecipe& recipe,
                  const JudgeOptions& options, const std::filesystem::path& file);

// The last step of that, from the reference's trace.
void save_with_limits(const std::filesystem::path& exact, const reference::Graph& graph,
                      const GoldenRecipe& recipe, size_t threads,
                      const std::filesystem::path& file);

// Why the golden is not what write_golden would make, as far as shows without running the model.
// Empty if it is current.
std::string why_stale(const Trace& golden, const AnyModel& model, const Job& job,
                      const GoldenRecipe& recipe);

// What differs between two goldens, in a phrase.
std::string what_moved(const Trace& before, const Trace& after);

}  // namespace lockstep
