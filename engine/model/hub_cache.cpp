#include "engine/model/hub_cache.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "engine/model/error.hpp"
#include "engine/model/mapped_file.hpp"
#include "engine/model/text.hpp"
#include "engine/model/tokenizer/unicode.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

fs::path cache_folder() {
  // In the order that huggingface_hub looks.
  constexpr auto places = std::to_array<std::pair<const char*, const char*>>({
      {"HF_HUB_CACHE", ""},
      {"HUGGINGFACE_HUB_CACHE", ""},
      {"HF_HOME", "hub"},
      {"XDG_CACHE_HOME", "huggingface/hub"},
      {"HOME", ".cache/huggingface/hub"},
  });
  for (const auto& [variable, below] : places) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != '\0') return fs::path(value) / below;
  }
  return {};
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
  if (!is_hub_id(id)) throw Error("no such file or folder");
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
