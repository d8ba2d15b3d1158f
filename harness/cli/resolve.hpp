#pragma once

#include "harness/commands/verify_calls.hpp"
#include "harness/judge/options.hpp"
#include "harness/models/any_model.hpp"
#include "harness/options/arguments.hpp"
#include "harness/run/runner.hpp"
#include "harness/servers/questions.hpp"
#include "harness/servers/target.hpp"

// From the command line as typed to the harness's own types.
namespace lockstep::cli {

size_t threads_of(const Arguments& arguments);

// Empty only if no input was given.
std::vector<Token> input_of(const Arguments& arguments, const AnyModel& model);

// With the built-in input if none was given.
Job job_of(const Arguments& arguments, const AnyModel& model, const RunSpec& spec);

// None for a causal decoder that is given only text.
std::optional<CallInputs> call_inputs_of(const Arguments& arguments, const AnyModel& model);

// With the --kv-* options, if it is mixed.
CacheSpec cache_of(const Arguments& arguments, std::string_view name);

// With --backend auto it holds avx, until the size of the run is known and settle_backend is
// called.
RunSpec run_spec_of(const Arguments& arguments, const AnyModel& model);
// If a GPU was passed over, it says so on standard error and returns that note.
std::optional<std::string> settle_backend(RunSpec& spec, const Arguments& arguments,
                                          const AnyModel& model,
                                          const engine::SessionLimits& limits);

// None unless a server was named.
std::optional<servers::Target> target_of(const Arguments& arguments);
servers::Wishes wishes_of(const Arguments& arguments, const AnyModel& model);

PairingOptions pairing_of(const Arguments& arguments);
JudgeOptions judge_options_of(const Arguments& arguments);

}  // namespace lockstep::cli
