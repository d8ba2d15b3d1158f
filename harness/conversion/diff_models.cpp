#include "harness/conversion/diff_models.hpp"

#include <algorithm>

#include "base/progress.hpp"
#include "harness/conversion/described.hpp"
#include "harness/conversion/smoothing.hpp"
#include "harness/conversion/text_side.hpp"
#include "harness/conversion/weights.hpp"
#include "harness/trace/identity.hpp"
#include "model/hub_cache.hpp"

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

}  // namespace

ModelComparison diff_models(const fs::path& source, const fs::path& conversion,
                            const std::optional<fs::path>& adapter_folder,
                            const ModelOptions& options, bool trusts_remote_code, size_t threads) {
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
  }
  if (of_family) {
    compare_families(*of_family, read_model_files(b, options), adapter, threads, comparison);
  } else {
    compare_described(a, b, adapter, trusts_remote_code, threads, comparison);
  }
  return comparison;
}

}  // namespace lockstep
