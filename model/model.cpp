#include "model/model.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace lockstep {
namespace {

std::map<TensorId, Weight> bind_all(const ModelFiles& files) {
  std::map<TensorId, Weight> weights;
  if (!files.quantisation.empty()) return weights;
  for (const TensorSpec& spec : tensor_specs(files.config)) weights[spec.id] = files.bind(spec);
  if (const auto unused = files.unused_tensors(); !unused.empty()) {
    throw Unsupported("tensor '{}' belongs to a feature that is not supported", unused.front());
  }
  // Versions of transformers disagree on which of the two to use.
  const auto embedding = weights.at({Role::Embedding}).bytes();
  const auto output = weights.at({Role::Output}).bytes();
  if (files.config.tied_output && output.data() != embedding.data() &&
      !std::ranges::equal(output, embedding)) {
    throw Error("tie_word_embeddings is true, but lm_head.weight differs from the embedding");
  }
  return weights;
}

}  // namespace

Model::Model(const std::filesystem::path& path, const ModelOptions& options)
    : files_(read_model_files(path, options)),
      weights_(
          concerning(fmt::format("model '{}'", path.string()), [&] { return bind_all(files_); })),
      tokenizer_(files_.path, files_.read_tokenizer) {}

std::string Model::what_lacks_kernels() const {
  if (!files_.quantisation.empty()) return "a quantization_config";
  for (const auto& [id, weight] : weights_) {
    if (!has_kernels(weight.type)) return fmt::format("weights of type {}", info(weight.type).name);
  }
  return "";
}

Weight Model::bias(Role role, int layer) const {
  const auto found = weights_.find({role, layer, true});
  return found == weights_.end() ? Weight{} : found->second;
}

}  // namespace lockstep
