#include "engine/model/model.hpp"

#include <algorithm>

#include "engine/model/error.hpp"

namespace lockstep {
namespace {

std::map<TensorId, Weight> bind_all(const ModelFiles& files) {
  std::map<TensorId, Weight> weights;
  for (const TensorSpec& spec : tensor_specs(files.config)) weights[spec.id] = files.bind(spec);
  if (const auto unused = files.unused_tensors(); !unused.empty()) {
    throw Error("tensor '{}' belongs to a feature that is not supported", unused.front());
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
          concerning(fmt::format("model '{}'", path.string()), [&] { return bind_all(files_); })) {}

Weight Model::bias(Role role, int layer) const {
  const auto found = weights_.find({role, layer, true});
  return found == weights_.end() ? Weight{} : found->second;
}

const Tokenizer& Model::tokenizer() const {
  if (!tokenizer_) {
    try {
      tokenizer_ = std::make_unique<Tokenizer>(files_.read_tokenizer());
    } catch (const std::exception& error) {
      throw Error("model '{}' has no usable tokenizer ({}); work with ids: --tokens, --ids",
                  path().string(), error.what());
    }
  }
  return *tokenizer_;
}

std::optional<Token> Model::bos() const {
  try {
    const std::vector<Token>& prefix = tokenizer().spec().prefix;
    return prefix.empty() ? std::nullopt : std::optional(prefix.front());
  } catch (const Error&) {
    return std::nullopt;
  }
}

void Model::require_known(std::span<const Token> tokens) const {
  for (size_t i = 0; i < tokens.size(); ++i) {
    if (tokens[i] < 0 || static_cast<size_t>(tokens[i]) >= config().vocab) {
      throw Error("token id {} at index {} is outside the vocabulary (0 to {})", tokens[i], i,
                  config().vocab - 1);
    }
  }
}

}  // namespace lockstep
