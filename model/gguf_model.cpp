#include <cmath>

#include "model/family.hpp"
#include "model/gguf_harmless.hpp"
#include "model/gguf_rope.hpp"
#include "model/model_files.hpp"
#include "model/ollama.hpp"
#include "model/tokenizer/readers.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

void read_sizes(GgufSettings& settings, const TensorStore& store, ModelConfig& config) {
  const auto embedding = store.tensors.find("token_embd.weight");
  if (embedding == store.tensors.end() || embedding->second.shape.empty()) {
    throw Error("tensor 'token_embd.weight' is missing");
  }
  config.layers = settings.count("block_count");
  config.hidden = settings.count("embedding_length");
  config.ffn = settings.count("feed_forward_length");
  config.heads = settings.count("attention.head_count");
  config.kv_heads = settings.count("attention.head_count_kv", config.heads);
  config.head_dim =
      settings.count("attention.key_length", config.hidden / std::max<size_t>(config.heads, 1));
  config.vocab = embedding->second.shape[0];
  config.context = settings.count("context_length", 0);
  settings.refuse_unless("attention.value_length", static_cast<double>(config.head_dim));
}

// GGUF states these only by the tensors that it holds.
void read_storage(const TensorStore& store, ModelConfig& config) {
  const auto has = [&](const char* name) { return store.tensors.contains(name); };
  config.tied_output = !has("output.weight");
  config.qkv_bias = has("blk.0.attn_q.bias") || has("blk.0.attn_qkv.bias");
  config.o_bias = has("blk.0.attn_output.bias");
  config.ffn_bias = has("blk.0.ffn_up.bias");
  config.storage.fused_qkv = has("blk.0.attn_qkv.weight");
  config.storage.fused_gate_up =
      !has("blk.0.ffn_gate.weight") && family_named(config.family).hf_storage.fused_gate_up;
}

void read_attention(GgufSettings& settings, const Family& family, ModelConfig& config) {
  const size_t window = settings.count("attention.sliding_window", family.gguf_window);
  const std::string_view pattern_key = "attention.sliding_window_pattern";
  // A period, or a flag for each layer.
  const std::vector<double> flags = settings.numbers(pattern_key);
  config.set_window(window,
                    flags.size() > 1 ? 0 : settings.count(pattern_key, family.window_period));
  if (flags.size() > 1) {
    if (flags.size() != config.layers)
      throw Error("'{}' does not have a flag for each layer", pattern_key);
    std::erase_if(config.windowed_layers,
                  [&](int layer) { return flags[static_cast<size_t>(layer)] == 0; });
  }

  if (config.layers == family.layers_with_hidden_scale && config.heads > 0) {
    const size_t share = config.hidden / config.heads;
    config.set_score_scale(1 / std::sqrt(share));
  }
  if (const float scale = settings.real("attention.scale", 0); scale != 0)
    config.set_score_scale(scale);
  settings.refuse_unless("attention.causal", 1);
}

void read_soft_caps(GgufSettings& settings, const Family& family, ModelConfig& config) {
  config.score_cap = settings.real("attn_logit_softcapping", family.gguf_score_cap);
  config.logit_cap = settings.real("final_logit_softcapping", family.gguf_logit_cap);
  // llama.cpp saves Gemma 2's caps with every model, even one that it never caps.
  const Family& gemma2 = family_named("gemma2");
  if (!family.has_score_cap && config.score_cap == gemma2.gguf_score_cap) config.score_cap = 0;
  if (!family.has_logit_cap && config.logit_cap == gemma2.gguf_logit_cap) config.logit_cap = 0;
}

void read_settings(const GgufMetadata& metadata, ModelFiles& files) {
  const std::string_view architecture = metadata.text("general.architecture").value_or("");
  GgufSettings settings(metadata, architecture);
  for (const std::string& key : settings.unread()) {
    const std::string name = key.substr(architecture.size() + 1);
    if (is_harmless(name, metadata.holds_only(key, 0))) {
      settings.ignore(name);
    } else {
      refuse_other_kinds(key);
    }
  }
  const Family& family = gguf_family(architecture);
  ModelConfig& config = files.config = family.base_config();
  TensorStore& store = files.store;
  if (is_ollama_gemma3(metadata)) assume_ollama_gemma3(settings);
  read_sizes(settings, store, config);
  read_storage(store, config);
  read_attention(settings, family, config);
  read_gguf_rope(settings, store, config);
  if (config.unrotated > 0 && !family.has_partial_rotation) {
    throw Error("partial rotation (rope.dimension_count) is not supported for {}", architecture);
  }
  config.norm_eps = settings.real("attention.layer_norm_rms_epsilon");
  read_soft_caps(settings, family, config);
  ignore_repeated_sizes(settings, config);
  files.ignored_settings = settings.unread();
}

}  // namespace

// Only the first part of a split file holds the model's metadata.
GgufMetadata read_gguf_parts(const fs::path& file, TensorStore& store) {
  GgufMetadata metadata = read_gguf(file, store);
  const size_t parts = metadata.count("split.count").value_or(1);
  if (parts <= 1) return metadata;
  const auto ending = [&](size_t part) {
    return fmt::format("-{:05}-of-{:05}.gguf", part + 1, parts);
  };
  const size_t named = metadata.count("split.no").value_or(0);
  const std::string name = file.filename().string();
  if (!name.ends_with(ending(named)))
    throw Error("this part of a split file must have a name that ends in {}", ending(named));
  for (size_t part = 0; part < parts; ++part) {
    if (part == named) continue;
    const std::string sibling = name.substr(0, name.size() - ending(named).size()) + ending(part);
    GgufMetadata other =
        concerning(sibling, [&] { return read_gguf(file.parent_path() / sibling, store); });
    if (part == 0) metadata = std::move(other);
  }
  return metadata;
}

ModelFiles read_gguf_model(const fs::path& file) {
  ModelFiles files;
  files.format = ModelFormat::Gguf;
  const GgufMetadata metadata = read_gguf_parts(file, files.store);
  // Ollama keeps an image encoder in the same file. Text never passes through it.
  std::erase_if(files.store.tensors, [](const auto& tensor) {
    return tensor.first.starts_with("v.") || tensor.first.starts_with("mm.");
  });
  read_settings(metadata, files);
  files.read_tokenizer = [metadata] { return read_gguf_tokenizer(metadata); };
  return files;
}

}  // namespace lockstep
