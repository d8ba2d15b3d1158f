#include "harness/conversion/described.hpp"

#include "base/json_file.hpp"
#include "harness/conversion/folders.hpp"
#include "harness/conversion/gguf_settings.hpp"
#include "harness/conversion/gguf_tensors.hpp"
#include "harness/conversion/gguf_towers.hpp"
#include "harness/conversion/text_side.hpp"
#include "harness/models/describer.hpp"
#include "model/hf_config.hpp"
#include "model/hf_quantisation.hpp"
#include "model/safetensors.hpp"
#include "model/tokenizer/readers.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using reports::ModelComparison;

// A folder of any architecture. It is described only if that is needed, which takes Python.
class AnyFolder {
 public:
  AnyFolder(const fs::path& folder, bool trusts_remote_code)
      : files(concerning_model(folder, [&] { return read_files(folder); })),
        checkpoint(concerning_model(
            folder, [&] { return reference::Checkpoint(files.store, files.quantisation); })),
        trusts_remote_code_(trusts_remote_code) {}

  Json stated_settings() const {
    return concerning_model(files.path, [&] {
      return Json::parse(arithmetic_settings(MappedFile(files.path / "config.json").text()));
    });
  }

  const reference::Description& description() {
    constexpr size_t tokens = 64;
    if (!description_) {
      concerning_model(files.path, [&] {
        description_.emplace(describe_with_transformers(
            {files.path, tokens, false, trusts_remote_code_, &checkpoint}));
      });
    }
    return *description_;
  }

  bool can_be_described() {
    try {
      return description().nodes > 0;
    } catch (const Error&) {
      return false;
    }
  }

  std::vector<reference::NamedWeight> parameters(const reference::Adapter* adapter = nullptr) {
    std::vector<reference::NamedWeight> all = description().parameters_over(checkpoint);
    if (adapter == nullptr) return all;
    for (reference::NamedWeight& one : all) one.values = adapter->applied_to(one.values);
    adapter->require_all_applied();
    return all;
  }

  const ModelFiles files;
  const reference::Checkpoint checkpoint;

 private:
  static ModelFiles read_files(const fs::path& folder) {
    return {.path = folder,
            .format = ModelFormat::HuggingFace,
            .config = {},
            .store = read_safetensors_folder(folder),
            .quantisation = read_quantisation(folder),
            .read_tokenizer = [folder] { return read_tokenizer_json(folder / "tokenizer.json"); },
            .ignored_settings = {}};
  }

  bool trusts_remote_code_;
  std::optional<reference::Description> description_;
};

// Returns the names of those that only one of them has.
std::vector<std::string> compare_json(const Json& a, const Json& b, const std::string& prefix,
                                      ModelComparison& comparison) {
  std::vector<std::string> one_sided;
  for (const auto& [key, value] : a.items()) {
    if (!b.contains(key)) {
      one_sided.push_back(prefix + key);
    } else if (value.is_object() && b[key].is_object()) {
      std::ranges::move(compare_json(value, b[key], prefix + key + ".", comparison),
                        std::back_inserter(one_sided));
    } else if (b[key] != value) {
      comparison.differences.push_back(
          {"setting", prefix + key, "",
           fmt::format("{} in A, {} in B", value.dump(), b[key].dump())});
    }
  }
  for (const auto& [key, value] : b.items()) {
    if (!a.contains(key)) one_sided.push_back(prefix + key);
  }
  return one_sided;
}

// Versions of transformers save different defaults, so what only one folder states is compared as
// transformers reads it. A setting that it has no default for matters only if the graph shows it.
void compare_settings(AnyFolder& a, AnyFolder& b, ModelComparison& comparison) {
  const auto one_sided = compare_json(a.stated_settings(), b.stated_settings(), "", comparison);
  if (one_sided.empty() || !comparison.differences.empty()) return;
  try {
    const auto as_read = [](AnyFolder& folder) {
      return Json::parse(arithmetic_settings(folder.description().settings));
    };
    const auto unknown = compare_json(as_read(a), as_read(b), "", comparison);
    if (!unknown.empty() && comparison.differences.empty() &&
        !a.description().computes_as(b.description())) {
      comparison.differences.push_back({"setting", fmt::format("{}", fmt::join(unknown, ", ")), "",
                                        "only one states it, and their graphs differ"});
    }
  } catch (const Error& error) {
    comparison.gaps.push_back(
        fmt::format("settings that only one config.json states ({}) were not compared: {}",
                    fmt::join(one_sided, ", "), error.what()));
  }
}

void compare_with_folder(AnyFolder& a, AnyFolder b, const reference::Adapter* adapter,
                         size_t threads, ModelComparison& comparison) {
  compare_settings(a, b, comparison);
  const TextSide text(a.files, comparison);
  compare_text_sides(text, TextSide(b.files, comparison), text.pieces().value_or(0), comparison);
  const bool has_one_saver = a.files.store.is_saved_by_mlx == b.files.store.is_saved_by_mlx;
  // If B lacks a tensor, it cannot be described, and the names tell most.
  if (has_one_saver && (have_one_layout(a.checkpoint, b.checkpoint) || !b.can_be_described()))
    return compare_by_name(a.checkpoint, b.checkpoint, adapter, threads, comparison);
  compare_parameters(a.parameters(adapter), b.parameters(), threads, comparison);
}

void compare_with_gguf(AnyFolder& a, const fs::path& file, const reference::Adapter* adapter,
                       size_t threads, ModelComparison& comparison) {
  ModelFiles b;
  b.path = file;
  const GgufMetadata metadata =
      concerning_model(file, [&] { return read_gguf_parts(file, b.store); });
  b.read_tokenizer = [&] { return read_gguf_tokenizer(metadata); };
  if (holds_a_tower(metadata)) {
    if (adapter != nullptr) throw Error("--adapter is only for a decoder of text");
    if (metadata.text("tokenizer.ggml.model")) {
      const TextSide text(a.files, comparison);
      compare_text_sides(text, TextSide(b, comparison), text.pieces().value_or(0), comparison);
    }
    return compare_with_tower(a.stated_settings(), a.checkpoint, metadata, b.store, threads,
                              comparison);
  }
  const reference::Description& source = a.description();
  concerning_model(file,
                   [&] { compare_with_gguf_settings(source, metadata, b.store, comparison); });
  const TextSide text(a.files, comparison);
  const TextSide of_b(b, comparison);
  compare_text_sides(text, of_b, of_b.pieces().value_or(source.vocab), comparison);
  compare_with_gguf_tensors(a.parameters(adapter),
                            {b.store, GgufLayout(source, metadata), text.pieces()}, threads,
                            comparison);
}

}  // namespace

void compare_described(const fs::path& source, const fs::path& conversion,
                       const reference::Adapter* adapter, bool trusts_remote_code, size_t threads,
                       ModelComparison& comparison) {
  AnyFolder a(source, trusts_remote_code);
  if (!fs::is_directory(conversion))
    return compare_with_gguf(a, conversion, adapter, threads, comparison);
  compare_with_folder(a, AnyFolder(conversion, trusts_remote_code), adapter, threads, comparison);
}

}  // namespace lockstep
