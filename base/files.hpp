#pragma once

#include <filesystem>
#include <fstream>
#include <functional>
#include <memory>
#include <span>
#include <string_view>

namespace lockstep {

// For reading anywhere in a file, from any thread. Unlike a mapping, it holds no memory.
class InputFile {
 public:
  explicit InputFile(const std::filesystem::path& path);

  // Throws unless it fills `out`.
  void read(size_t offset, std::span<std::byte> out) const;
  // Whether anyone holds it with an exclusive flock.
  bool is_locked() const;

 private:
  std::unique_ptr<FILE, int (*)(FILE*)> file_;
};

// A new folder that is removed, with all that it holds, at the end of its scope.
class ScratchFolder {
 public:
  explicit ScratchFolder(
      const std::filesystem::path& parent = std::filesystem::temp_directory_path());
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

// A file or folder that is built beside its target and takes its place only when complete.
class PendingOutput {
 public:
  explicit PendingOutput(const std::filesystem::path& target);

  // An empty folder at path(). Throws if the target exists and is anything but an empty folder.
  static PendingOutput new_folder(const std::filesystem::path& target) {
    return {target, NewFolder{}};
  }

  std::filesystem::path path() const { return scratch_.path() / "incomplete"; }
  void commit() const;

 private:
  struct NewFolder {};
  PendingOutput(const std::filesystem::path& target, NewFolder /*tag*/);

  std::filesystem::path target_;
  ScratchFolder scratch_;
};

// Writes a file whole or not at all. Pipes and devices are written in place.
void write_file(const std::filesystem::path& target,
                const std::function<void(std::ostream&)>& write);
void write_file(const std::filesystem::path& target, std::string_view text);

}  // namespace lockstep
