#include "engine/model/model.hpp"

#include <algorithm>
#include <set>

#include "engine/model/named.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

ModelFiles read_files(const fs::path& path) {
  if (!fs::exists(path)) throw Error("no such file or folder");
  if (fs::is_directory(path)) return read_hf_model(path);
  if (path.extension() == ".safetensors" || path.filename() == "config.json") {
    throw Error("name the folder that holds this file");
  }
  return read_gguf_model(path);
}

Weight bind(const TensorStore& store, const std::string& name, const TensorSpec& spec) {
  const auto found = store.tensors.find(name);
  if (found == store.tensors.end()) throw Error("tensor '{}' is missing", name);
  const StoredTensor& tensor = found->second;
  if (tensor.type == nullptr) {
    throw Error("tensor '{}' has weight type {}, which is not supported (supported: {})", name,
                tensor.type_name, list_names(weight_types));
  }
  if (tensor.shape != spec.shape) {
    throw Error("tensor '{}' has shape [{}] where the configuration needs [{}]", name,
                fmt::join(tensor.shape, ", "), fmt::join(spec.shape, ", "));
  }
  return {tensor.type->type, spec.rows(), spec.cols(), tensor.data};
}

std::map<TensorId, Weight> bind_all(const ModelFiles& files) {
  std::map<TensorId, Weight> weights;
  std::set<std::string> used;
  for (const TensorSpec& spec : tensor_specs(files.config)) {
    const std::string& name = spec.name(files.format);
    const bool tied = spec.id.role == Role::Output && files.config.tied_output;
    weights[spec.id] = tied && !files.store.tensors.contains(name) ? weights.at({Role::Embedding})
                                                                   : bind(files.store, name, spec);
    used.insert(name);
  }
  for (const auto& [name, tensor] : files.store.tensors) {
    // Old checkpoints saved this buffer, which transformers recomputes from the configuration.
    if (used.contains(name) || name.ends_with("rotary_emb.inv_freq")) continue;
    throw Error("tensor '{}' belongs to a feature that is not supported", name);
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

Model::Model(const fs::path& path) : path_(path) {
  concerning(fmt::format("model '{}'", path.string()), [&] {
    files_ = read_files(path);
    files_.config.validate();
    weights_ = bind_all(files_);
  });
}

const Tokenizer& Model::tokenizer() const {
  if (!tokenizer_) {
    try {
      tokenizer_ = std::make_unique<Tokenizer>(files_.read_tokenizer());
    } catch (const std::exception& error) {
      throw Error("model '{}' has no usable tokenizer ({}); work with ids: --tokens, --ids",
                  path_.string(), error.what());
    }
  }
  return *tokenizer_;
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
