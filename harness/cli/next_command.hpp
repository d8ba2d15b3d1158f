#pragma once

#include "harness/options/arguments.hpp"

namespace lockstep::cli {

// The command that tells most about a divergence, with the options that were typed for this one.
std::string next_command(const Arguments& arguments, const reports::Verdict& verdict);

}  // namespace lockstep::cli
