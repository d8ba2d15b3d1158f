#include "harness/conversion/diff_models.hpp"

#include <algorithm>

#include "engine/model/hf_config.hpp"
#include "engine/model/hf_quantisation.hpp"
#include "engine/model/hub_cache.hpp"
#include "engine/model/json_file.hpp"
#include "engine/model/safetensors.hpp"
#include "engine/model/tokenizer/readers.hpp"
#include "harness/conversion/folders.hpp"
#include "harness/conversion/smoothing.hpp"
#include "harness/conversion/text_side.hpp"
#include "harness/conversion/weights.hpp"
#include "harness/support/progress.hpp"
#include "harness/trace/identity.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using reports::ModelComparison;

// `pieces` is how many ids the source's tokenizer can spell text with, if it is known.
void compare_settings(const ModelConfig& a, ModelConfig b, std::optional<size_t> pieces,
                      ModelComparison& comparison) {
  if (pieces && b.vocab < a.vocab && b.vocab >= *pieces) {
    comparison.notes.push_back(
        fmt::format("B drops {} padding rows of the embedding", a.vocab - b.vocab));
    b.vocab = a.vocab;
  }
  if (a.context != b.context) {
    comparison.notes.push_back(
        fmt::format("the declared context is {} in A and {} in B", a.context, b.context));
  }
  for (const auto& [name, value, other] :
       differing_settings(describe_architecture(a), describe_architecture(b))) {
    comparison.differences.push_back(
        {"setting", name, "", fmt::format("{} in A, {} in B", value, other)});
  }
}

void compare_tensors(const reference::FamilyWeights& a, const reference::FamilyWeights& b,
                     size_t threads, ModelComparison& comparison) {
  std::map<TensorId, TensorSpec> theirs;
  for (TensorSpec& spec : tensor_specs(b.files.config)) theirs.emplace(spec.id, std::move(spec));
  const std::vector<TensorSpec> specs = tensor_specs(a.files.config);
  const Smoothing smoothing(a, b);
  if (smoothing.count() > 0) {
    comparison.notes.push_back(
        fmt::format("B has moved factors across the inputs of {} products, as AWQ and SmoothQuant "
                    "do; they cancel",
                    smoothing.count()));
  }
  Progress progress("comparing weights");
  for (const TensorSpec& spec : specs) {
    progress.update(static_cast<double>(comparison.compared_tensors) /
                    static_cast<double>(specs.size()));
    // Where the settings give B no such tensor, or another shape, they have been reported.
    const auto other = theirs.find(spec.id);
    const bool by_token = spec.id.role == Role::Embedding || spec.id.role == Role::Output;
    if (other == theirs.end() || other->second.cols() != spec.cols() ||
        (other->second.rows() != spec.rows() && !by_token))
      continue;
    compare_tensor({a, spec}, {b, other->second}, {threads}, [&](ValuePair& pair) {
      smoothing.apply(spec.id, pair);
    }).add_to(comparison, other->second.name(b.files.format));
  }
  for (const std::string& name : b.unused_tensors()) {
    comparison.differences.push_back(
        {"tensor", name, "unexpected", "B's settings have no use for it"});
  }
}

template <typename Work>
auto concerning_model(const fs::path& path, const Work& work) {
  return concerning(fmt::format("model '{}'", path.string()), work);
}

void compare_families(const Model& source, const ModelFiles& conversion,
                      const reference::Adapter* adapter, size_t threads,
                      ModelComparison& comparison) {
  const auto a = concerning_model(source.path(), [&] {
    const reference::FamilyWeights weights(source.files(), adapter);
    weights.require_complete();
    return weights;
  });
  const auto b =
      concerning_model(conversion.path, [&] { return reference::FamilyWeights(conversion); });
  const TextSide text(source.files(), comparison);
  compare_settings(source.config(), conversion.config, text.pieces(), comparison);
  compare_text_sides(text, TextSide(conversion, comparison), conversion.config.vocab, comparison);
  compare_tensors(a, b, threads, comparison);
}

// Of any architecture, and so without a configuration.
ModelFiles read_any_folder(const fs::path& folder) {
  return concerning_model(folder, [&] {
    ModelFiles files;
    files.path = folder;
    files.format = ModelFormat::HuggingFace;
    files.store = read_safetensors_folder(folder);
    files.quantisation = read_quantisation(folder);
    files.read_tokenizer = [folder] { return read_tokenizer_json(folder / "tokenizer.json"); };
    return files;
  });
}

// Versions of transformers save different defaults, so only what both state is compared.
void compare_stated(const Json& a, const Json& b, const std::string& prefix,
                    ModelComparison& comparison) {
  for (const auto& [key, value] : a.items()) {
    if (!b.contains(key) || b[key] == value) continue;
    if (value.is_object() && b[key].is_object()) {
      compare_stated(value, b[key], prefix + key + ".", comparison);
    } else {
      comparison.differences.push_back(
          {"setting", prefix + key, "",
           fmt::format("{} in A, {} in B", value.dump(), b[key].dump())});
    }
  }
}

void compare_folders(const ModelFiles& source, const ModelFiles& conversion,
                     const reference::Adapter* adapter, size_t threads,
                     ModelComparison& comparison) {
  const auto settings_of = [](const ModelFiles& files) {
    return concerning_model(files.path, [&] {
      return Json::parse(arithmetic_settings(MappedFile(files.path / "config.json").text()));
    });
  };
  const auto checkpoint_of = [](const ModelFiles& files) {
    return concerning_model(files.path,
                            [&] { return reference::Checkpoint(files.store, files.quantisation); });
  };
  const Json a = settings_of(source);
  const Json b = settings_of(conversion);
  compare_stated(a, b, "", comparison);
  std::vector<std::string> one_sided;
  for (const auto& [own, other] : {std::tie(a, b), std::tie(b, a)}) {
    for (const auto& [key, value] : own.items()) {
      if (!other.contains(key) && !value.is_null()) one_sided.push_back(key);
    }
  }
  if (!one_sided.empty()) {
    comparison.notes.push_back(
        fmt::format("settings that only one config.json states were not compared: {}",
                    fmt::join(one_sided, ", ")));
  }
  const TextSide text(source, comparison);
  compare_text_sides(text, TextSide(conversion, comparison), text.pieces().value_or(0), comparison);
  compare_by_name(checkpoint_of(source), checkpoint_of(conversion), adapter, threads, comparison);
}

}  // namespace

ModelComparison diff_models(const fs::path& source, const fs::path& conversion,
                            const std::optional<fs::path>& adapter_folder,
                            const ModelOptions& options, size_t threads) {
  std::optional<reference::Adapter> held;
  const reference::Adapter* adapter = adapter_folder ? &held.emplace(*adapter_folder) : nullptr;
  const auto locate = [](const fs::path& path) {
    return fs::exists(path)
               ? path
               : concerning_model(path, [&] { return find_in_hub_cache(path.string()); });
  };
  const fs::path a = locate(source);
  const fs::path b = locate(conversion);
  ModelComparison comparison;
  comparison.source = a.string();
  comparison.conversion = b.string();
  std::optional<Model> of_family;
  try {
    of_family.emplace(a, options);
  } catch (const Unsupported& error) {
    if (!fs::is_directory(a)) throw;
    if (!fs::is_directory(b)) {
      throw Error(
          "{}; to hold a GGUF file to such a folder, `check` a dump from lockstep-llama with the "
          "folder as --model",
          error.what());
    }
  }
  if (of_family) {
    compare_families(*of_family, read_model_files(b, options), adapter, threads, comparison);
  } else {
    compare_folders(read_any_folder(a), read_any_folder(b), adapter, threads, comparison);
  }
  return comparison;
}

}  // namespace lockstep
