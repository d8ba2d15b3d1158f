#include "harness/conversion/diff_models.hpp"

#include <algorithm>

#include "engine/model/error.hpp"
#include "engine/model/tokenizer/tokenizer_config.hpp"
#include "harness/conversion/vocabulary.hpp"
#include "harness/conversion/weights.hpp"
#include "harness/support/progress.hpp"
#include "harness/trace/identity.hpp"

namespace lockstep {
namespace {

using reports::ModelComparison;

// Converters let tokenizer_config.json overrule tokenizer.json here, though transformers 5 does
// not.
void follow_tokenizer_config(const std::filesystem::path& folder, TokenizerSpec& spec,
                             ModelComparison& comparison) {
  const TokenizerConfig config(folder);
  for (const auto& [role, ids] : {std::pair{"bos", &spec.prefix}, {"eos", &spec.suffix}}) {
    const auto stated = config.ids_to_add(role, spec);
    if (!stated || *stated == *ids) continue;
    comparison.notes.push_back(
        fmt::format("{}: add_{}_token in tokenizer_config.json gives [{}], which was compared; "
                    "tokenizer.json gives [{}]",
                    folder.string(), role, fmt::join(*stated, ","), fmt::join(*ids, ",")));
    *ids = *stated;
  }
}

std::unique_ptr<Tokenizer> tokenizer_of(const ModelFiles& model, ModelComparison& comparison) {
  try {
    TokenizerSpec spec = model.read_tokenizer();
    if (model.format == ModelFormat::HuggingFace)
      follow_tokenizer_config(model.path, spec, comparison);
    return std::make_unique<Tokenizer>(std::move(spec));
  } catch (const std::exception& error) {
    comparison.notes.push_back(
        fmt::format("the vocabulary was not compared: {}: {}", model.path.string(), error.what()));
    return nullptr;
  }
}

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

void compare_tensors(const ModelFiles& a, const ModelFiles& b, size_t threads,
                     ModelComparison& comparison) {
  std::map<TensorId, TensorSpec> theirs;
  for (TensorSpec& spec : tensor_specs(b.config)) theirs.emplace(spec.id, std::move(spec));
  const std::vector<TensorSpec> specs = tensor_specs(a.config);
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

    const TensorComparison result = compare_tensor({a, spec}, {b, other->second}, {threads});
    ++comparison.compared_tensors;
    if (result.difference) {
      comparison.differences.push_back(*result.difference);
    } else if (result.ratio > comparison.closest_ratio) {
      comparison.closest_ratio = result.ratio;
      comparison.closest_tensor = other->second.name(b.format);
    }
  }
  for (const std::string& name : b.unused_tensors()) {
    comparison.differences.push_back(
        {"tensor", name, "unexpected", "B's settings have no use for it"});
  }
}

}  // namespace

ModelComparison diff_models(const Model& source_model, const ModelFiles& conversion,
                            size_t threads) {
  const ModelFiles& source = source_model.files();
  ModelComparison comparison;
  comparison.source = source.path.string();
  comparison.conversion = conversion.path.string();
  const auto a = tokenizer_of(source, comparison);
  const auto b = tokenizer_of(conversion, comparison);
  compare_settings(source.config, conversion.config,
                   a ? std::optional(a->spec().pieces.size()) : std::nullopt, comparison);
  if (a && b) {
    comparison.compared_vocabulary = true;
    std::ranges::move(compare_vocabularies(*a, *b, conversion.config.vocab),
                      std::back_inserter(comparison.differences));
  }
  compare_tensors(source, conversion, threads, comparison);
  return comparison;
}

}  // namespace lockstep
