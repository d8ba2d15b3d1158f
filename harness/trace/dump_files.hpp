#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

// What lies in a dump folder, before any of it is read.
namespace lockstep {

// One step's arrays, by name without the extension.
using StepFiles = std::map<std::string, std::filesystem::path>;
using NumberedFolders = std::map<size_t, std::filesystem::path>;

StepFiles list_arrays(const std::filesystem::path& folder);
// A folder without any is step 0 itself.
NumberedFolders list_steps(const std::filesystem::path& folder);
// Throws if they lie beside steps, or if one is missing between the others.
NumberedFolders list_ranks(const std::filesystem::path& folder);

// Files in a format that is not read, and folders of arrays that are no step or rank.
std::vector<std::string> list_passed_over(const std::filesystem::path& folder);

// Throws if its writer did not end cleanly.
void require_finished(const std::filesystem::path& folder);

}  // namespace lockstep
