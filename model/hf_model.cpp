#include "base/error.hpp"
#include "base/text.hpp"
#include "model/hf_config.hpp"
#include "model/hf_quantisation.hpp"
#include "model/model_files.hpp"
#include "model/safetensors.hpp"
#include "model/tokenizer/readers.hpp"
#include "model/tokenizer/tokenizer_config.hpp"

namespace lockstep {
namespace {

bool serves_text(std::string_view name) {
  if (name.starts_with("model.")) name.remove_prefix(std::string_view("model.").size());
  // Old checkpoints saved inv_freq, which transformers recomputes from the configuration.
  return !name.starts_with("vision_tower.") && !name.starts_with("multi_modal_projector.") &&
         !name.ends_with("rotary_emb.inv_freq");
}

// A model that also takes images holds the language model's tensors under a longer name.
void keep_language_model(TensorStore& store) {
  decltype(store.tensors) kept;
  for (auto& [name, tensor] : store.tensors) {
    if (!serves_text(name)) continue;
    if (!kept.emplace(replace_all(name, "language_model.", ""), std::move(tensor)).second) {
      throw Error("tensor '{}' is stored twice", name);
    }
  }
  store.tensors = std::move(kept);
}

}  // namespace

ModelFiles read_hf_model(const std::filesystem::path& folder) {
  ModelFiles files;
  files.format = ModelFormat::HuggingFace;
  files.config = concerning("config.json", [&] { return read_hf_config(folder / "config.json"); });
  files.quantisation = read_quantisation(folder);
  files.store = read_safetensors_folder(folder);
  keep_language_model(files.store);
  files.read_tokenizer = [folder, family = files.config.family] {
    TokenizerSpec spec = concerning("tokenizer.json",
                                    [&] { return read_tokenizer_json(folder / "tokenizer.json"); });
    // For the others, such as Mistral and Phi-3, transformers takes tokenizer.json as it is.
    if (family == "llama" && !spec.byte_level) TokenizerConfig(folder).apply_legacy(spec);
    return spec;
  };
  return files;
}

}  // namespace lockstep
