#include "model/hub_cache.hpp"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "base/error.hpp"
#include "base/mapped_file.hpp"
#include "base/text.hpp"
#include "model/tokenizer/unicode.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// "~" or "~user" at the start. No shell has expanded it if it came from a .env or a Dockerfile.
std::string with_home_expanded(const std::string& path) {
  if (!path.starts_with('~')) return path;
  const size_t end = std::min(path.find('/'), path.size());
  const std::string user = path.substr(1, end - 1);
  const char* home = user.empty() ? std::getenv("HOME") : nullptr;
  if (home == nullptr) {
    const passwd* account = user.empty() ? getpwuid(getuid()) : getpwnam(user.c_str());
    if (account == nullptr) return path;
    home = account->pw_dir;
  }
  return home + path.substr(end);
}

// "$NAME" or "${NAME}". One that is not set stays as it is.
std::string with_variables_expanded(const std::string& path) {
  if (path.find('$') == std::string::npos) return path;
  std::string expanded;
  const char* done = path.data();
  for (const std::string_view use : Regex(R"(\$(\w+|\{\w+\}))").matches(path)) {
    const char* value = std::getenv(std::string(split(use, "${}").front()).c_str());
    expanded.append(done, use.data()).append(value == nullptr ? use : value);
    done = use.data() + use.size();
  }
  return expanded + done;
}

fs::path cache_folder() {
  // In the order that huggingface_hub looks.
  constexpr auto places = std::to_array<std::pair<const char*, const char*>>({
      {"HF_HUB_CACHE", ""},
      {"HUGGINGFACE_HUB_CACHE", ""},
      {"HF_HOME", "hub"},
      {"XDG_CACHE_HOME", "huggingface/hub"},
  });
  for (const auto& [variable, below] : places) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != '\0')
      return fs::path(with_variables_expanded(with_home_expanded(value))) / below;
  }
  return with_home_expanded("~/.cache/huggingface/hub");
}

// These characters mean nothing to a shell, so the command in the error is safe to paste.
bool is_hub_id(const std::string& id) {
  const Regex form(R"(\A[A-Za-z0-9][-.A-Za-z0-9_]*/[A-Za-z0-9][-.A-Za-z0-9_]*)"
                   R"(((/[A-Za-z0-9][-.A-Za-z0-9_]*)+\.gguf|(?<!\.gguf))\z)");
  const bool ascii = std::ranges::all_of(id, [](unsigned char byte) { return byte < 0x80; });
  return ascii && !form.matches(id).empty();
}

}  // namespace

fs::path find_in_hub_cache(const std::string& id) {
  if (!is_hub_id(id))
    throw Error(
        "no such file or folder; give a GGUF file, a Hugging Face folder or a cached OWNER/NAME");
  const std::vector<std::string_view> parts = split(id, "/");
  const std::string repository = fmt::format("{}/{}", parts[0], parts[1]);
  const std::string file = parts.size() > 2 ? id.substr(repository.size() + 1) : "";
  const fs::path folder = cache_folder() / fmt::format("models--{}--{}", parts[0], parts[1]);
  if (fs::exists(folder / "refs/main")) {
    const MappedFile revision(folder / "refs/main");
    const fs::path snapshot = folder / "snapshots" / strip_right(revision.text());
    if (!file.empty() && fs::exists(snapshot / file)) return snapshot / file;
    const bool has_weights = fs::exists(snapshot / "model.safetensors") ||
                             fs::exists(snapshot / "model.safetensors.index.json");
    if (file.empty() && has_weights) return snapshot;
  }
  throw Error(
      "no such file or folder, and not in the Hugging Face cache; to download it, run: hf download "
      "{}{}{}",
      repository, file.empty() ? "" : " ", file);
}

}  // namespace lockstep
