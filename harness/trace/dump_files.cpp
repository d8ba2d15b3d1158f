#include "harness/trace/dump_files.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "base/files.hpp"
#include "base/text.hpp"
#include "harness/trace/array_file.hpp"
#include "harness/trace/trace.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// macOS leaves hidden twins of the files that it copies.
bool is_hidden(const fs::path& path) { return path.filename().string().starts_with('.'); }

bool is_array(const fs::path& path) {
  return ArrayFile::has_known_extension(path) && !is_hidden(path);
}

bool holds_no_tensor(const fs::path& path) {
  constexpr std::array extensions = {"",     ".txt",  ".md", ".log", ".json",
                                     ".ini", ".html", ".db", ".lock"};
  return is_hidden(path) || std::ranges::count(extensions, path.extension().string()) > 0;
}

// The folders such as step3 or rank0.
NumberedFolders list_numbered(const fs::path& folder, const std::string& prefix) {
  NumberedFolders found;
  for (const fs::path& path : fs::directory_iterator(folder)) {
    const std::string name = path.filename().string();
    if (!fs::is_directory(path) || !name.starts_with(prefix)) continue;
    const size_t number = concerning(
        name, [&] { return parse_count(name.substr(prefix.size()), prefix + " number"); });
    if (!found.emplace(number, path).second)
      throw Error("there are two folders for {} {}", prefix, number);
  }
  return found;
}

}  // namespace

StepFiles list_arrays(const fs::path& folder) {
  StepFiles files;
  for (const fs::path& path : fs::directory_iterator(folder)) {
    if (is_array(path) && !files.emplace(path.stem().string(), path).second)
      throw Error("'{}' is there in two formats", path.stem().string());
  }
  return files;
}

NumberedFolders list_steps(const fs::path& folder) {
  NumberedFolders steps = list_numbered(folder, "step");
  if (steps.empty()) return {{0, folder}};
  if (const StepFiles stray = list_arrays(folder); !stray.empty()) {
    throw Error("'{}' is beside the step folders, not in one",
                stray.begin()->second.filename().string());
  }
  return steps;
}

NumberedFolders list_ranks(const fs::path& folder) {
  NumberedFolders ranks = list_numbered(folder, "rank");
  if (!ranks.empty() && !(list_numbered(folder, "step").empty() && list_arrays(folder).empty()))
    throw Error("it has steps of its own beside the folders of ranks, and so holds two runs");
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    if (!ranks.contains(rank)) throw Error("the folder of rank {} is missing", rank);
  }
  return ranks;
}

std::vector<std::string> list_passed_over(const fs::path& folder) {
  const NumberedFolders steps = list_numbered(folder, "step");
  std::vector<std::string> found;
  const auto look_in = [&](const fs::path& place, bool is_a_step) {
    for (const fs::path& path : fs::directory_iterator(place)) {
      const std::string name = path.filename().string();
      const bool is_read = is_array(path) || (!is_a_step && name.starts_with("step"));
      const bool may_hold_tensors =
          fs::is_directory(path) ? std::ranges::any_of(fs::recursive_directory_iterator(path),
                                                       is_array, &fs::directory_entry::path)
                                 : is_a_step && !holds_no_tensor(path);
      if (may_hold_tensors && !is_read && !is_hidden(path))
        found.push_back(path.lexically_relative(folder).string());
    }
  };
  look_in(folder, steps.empty());
  for (const auto& [number, path] : steps) look_in(path, true);
  std::ranges::sort(found);
  return found;
}

void require_finished(const fs::path& folder) {
  if (const fs::path mark = folder / "UNFINISHED"; fs::exists(mark)) {
    // A writer may leave its reason there.
    const std::string text = fs::is_regular_file(mark) ? read_text_file(mark) : "";
    throw Error("its writer did not finish{}; delete the file UNFINISHED to judge what is there",
                text.empty() ? ", or found an older dump there"
                             : fmt::format(" ({})", text.substr(0, text.find('\n'))));
  }
  // A writer that is still alive may be the one that asks for the verdict.
  if (fs::exists(folder / writer_lock_file) && !InputFile(folder / writer_lock_file).is_locked()) {
    throw Error(
        "its writer did not finish: it ended without lockstep_dump_close or a normal exit; delete "
        "the file {} to judge what is there",
        writer_lock_file);
  }
}

}  // namespace lockstep
