#pragma once

#include <filesystem>
#include <map>
#include <string>

// The Python files that a model's folder brings along.
namespace lockstep {

inline constexpr const char* own_code_left_aside =
    "the folder's own code, which was left aside; --trust-remote-code runs it";

// Whether its config.json names such code for the model.
bool has_own_code(const std::filesystem::path& folder);

// By path within the folder. Line ends do not count, as git may change them.
std::map<std::string, std::string> checksums_of_code(const std::filesystem::path& folder);

}  // namespace lockstep
