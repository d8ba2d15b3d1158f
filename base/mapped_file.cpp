#include "base/mapped_file.hpp"

#include <strings.h>
#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>

#include "base/error.hpp"

namespace lockstep {

MappedFile::MappedFile(const std::filesystem::path& path) {
  if (!std::filesystem::exists(path)) throw Error("no such file");
  if (!std::filesystem::is_regular_file(path)) throw Error("not a regular file");
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "rb"), std::fclose);
  if (!file) throw Error("cannot open it: {}", std::strerror(errno));
  size_ = std::filesystem::file_size(path);
  if (size_ == 0) return;
  void* address = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, fileno(file.get()), 0);
  if (address == MAP_FAILED) throw Error("cannot map it: {}", std::strerror(errno));
  data_.reset(static_cast<const std::byte*>(address),
              [address, size = size_](const std::byte*) { munmap(address, size); });
}

void MappedFile::reject_placeholder() const {
  if (size_ == 0) throw Error("the file is empty");
  if (text().starts_with("version https://git-lfs")) {
    throw Error("this is a Git LFS pointer, not the file itself; run 'git lfs pull'");
  }
  // A page may start with a byte-order mark and blank lines.
  const std::string_view head = text().substr(0, 1024);
  const std::string tag(
      head.substr(std::min(head.find_first_not_of("\xEF\xBB\xBF \t\r\n"), head.size())));
  for (const std::string_view opening : {"<!doctype", "<html"}) {
    if (strncasecmp(tag.c_str(), opening.data(), opening.size()) == 0)
      throw Error("this is a saved web page, not the file itself");
  }
}

}  // namespace lockstep
