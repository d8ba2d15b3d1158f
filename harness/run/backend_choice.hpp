#pragma once

#include "harness/models/any_model.hpp"
#include "harness/run/runner.hpp"

namespace lockstep {

// Sets the spec's backend to the one that is named. "auto" is cuda if a GPU can honour the options
// and hold a session of this size, and else avx. Returns a note if it passed over a GPU.
std::optional<std::string> choose_backend(RunSpec& spec, std::string_view name,
                                          const AnyModel& model,
                                          const engine::SessionLimits& limits);

}  // namespace lockstep
