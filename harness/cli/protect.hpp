#pragma once

#include <filesystem>

#include "harness/options/arguments.hpp"

namespace lockstep::cli {

// Throws if writing `target` would destroy one of the command's inputs.
void protect_inputs(const Arguments& arguments, const std::filesystem::path& target);

// Likewise, and also if `target` is of a kind that no report should replace.
void protect_from_report(const Arguments& arguments, const std::filesystem::path& target);

}  // namespace lockstep::cli
