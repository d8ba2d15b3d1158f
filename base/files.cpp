#include "base/files.hpp"

#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "base/error.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// Follows links, so that the rename replaces the file and not the link to it.
fs::path resolve(const fs::path& target) {
  const fs::path resolved = fs::weakly_canonical(fs::absolute(target));
  if (fs::is_other(resolved))
    throw Error("cannot write '{}': it is not a regular file", target.string());
  return resolved.has_filename() ? resolved : resolved.parent_path();
}

void write_in_place(const fs::path& path, const fs::path& shown,
                    const std::function<void(std::ostream&)>& write) {
  std::ofstream stream;
  stream.exceptions(std::ios::failbit | std::ios::badbit);
  try {
    stream.open(path, std::ios::binary);
    write(stream);
    stream.close();
  } catch (const std::ios::failure&) {
    throw Error("cannot write '{}': {}", shown.string(), std::strerror(errno));
  }
}

}  // namespace

InputFile::InputFile(const fs::path& path) : file_(std::fopen(path.c_str(), "rbe"), std::fclose) {
  if (!file_) throw Error("cannot open it: {}", std::strerror(errno));
}

void InputFile::read(size_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t count =
        pread(fileno(file_.get()), out.data(), out.size(), static_cast<off_t>(offset));
    if (count < 0) throw Error("cannot read it: {}", std::strerror(errno));
    if (count == 0) throw Error("it is truncated");
    offset += static_cast<size_t>(count);
    out = out.subspan(static_cast<size_t>(count));
  }
}

bool InputFile::is_locked() const {
  return flock(fileno(file_.get()), LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK;
}

ScratchFolder::ScratchFolder(const fs::path& parent) {
  std::string name = (parent / ".lockstep-XXXXXX").string();
  if (mkdtemp(name.data()) == nullptr) {
    throw Error("cannot write in '{}': {}", parent.string(), std::strerror(errno));
  }
  path_ = name;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

PendingOutput::PendingOutput(const fs::path& target)
    : target_(resolve(target)), scratch_(target_.parent_path()) {}

PendingOutput::PendingOutput(const fs::path& target, NewFolder /*tag*/) : PendingOutput(target) {
  if (fs::exists(target) && !(fs::is_directory(target) && fs::is_empty(target)))
    throw Error("'{}' exists already; name a new or empty folder", target.string());
  fs::create_directory(path());
}

void PendingOutput::commit() const {
  std::error_code error;
  fs::rename(path(), target_, error);
  if (error) throw Error("cannot write '{}': {}", target_.string(), error.message());
}

void write_file(const fs::path& target, const std::function<void(std::ostream&)>& write) {
  if (fs::is_other(target)) return write_in_place(target, target, write);
  const PendingOutput output(target);
  write_in_place(output.path(), target, write);
  output.commit();
}

void write_file(const fs::path& target, std::string_view text) {
  write_file(target, [&](std::ostream& stream) { stream << text; });
}

}  // namespace lockstep
