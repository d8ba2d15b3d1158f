#include "harness/models/own_code.hpp"

#include "base/checksum.hpp"
#include "base/json_file.hpp"

namespace lockstep {

namespace fs = std::filesystem;

bool has_own_code(const fs::path& folder) {
  if (!fs::is_regular_file(folder / "config.json")) return false;
  const Json config = read_python_json(folder / "config.json");
  const Json classes = field(config, "auto_map", Json::object());
  return std::ranges::any_of(
      std::array{"AutoConfig", "AutoModelForCausalLM", "AutoModelForImageTextToText"},
      [&](const char* kind) { return has_field(classes, kind); });
}

std::map<std::string, std::string> checksums_of_code(const fs::path& folder) {
  std::map<std::string, std::string> checksums;
  for (auto entry = fs::recursive_directory_iterator(folder); entry != fs::end(entry); ++entry) {
    const fs::path& file = entry->path();
    if (file.filename().string().starts_with('.')) {
      entry.disable_recursion_pending();
    } else if (file.extension() == ".py" && entry->is_regular_file()) {
      checksums[file.lexically_relative(folder).string()] =
          checksum_of_bytes(replace_all(MappedFile(file).text(), "\r\n", "\n"));
    }
  }
  return checksums;
}

}  // namespace lockstep
