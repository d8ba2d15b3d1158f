#include <cmath>

#include "engine/model/family.hpp"
#include "engine/model/gguf_rope.hpp"
#include "engine/model/model_files.hpp"
#include "engine/model/tokenizer/readers.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// Only the first part of a split file holds the model's metadata.
GgufMetadata read_parts(const fs::path& file, TensorStore& store) {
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
  const size_t window = settings.count("attention.sliding_window", 0);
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
  config.score_cap = settings.real("attn_logit_softcapping", 0);
  settings.refuse_unless("attention.causal", 1);
}

ModelConfig read_config(const GgufMetadata& metadata, TensorStore& store) {
  const std::string_view architecture = metadata.text("general.architecture").value_or("");
  for (const std::string& key : metadata.keys()) {
    if (!key.starts_with(fmt::format("{}.", architecture))) continue;
    // Some converters write an expert count of 0 for a dense model.
    const bool counts_nothing =
        key.ends_with("_count") && metadata.numbers(key) == std::vector{0.0};
    if (!counts_nothing) refuse_other_kinds(key);
  }
  const Family& family = gguf_family(architecture);
  ModelConfig config = family.base_config();
  GgufSettings settings(metadata, architecture);
  read_sizes(settings, store, config);
  read_storage(store, config);
  read_attention(settings, family, config);
  read_gguf_rope(settings, store, config);
  if (config.unrotated > 0 && !family.has_partial_rotation) {
    throw Error("partial rotation (rope.dimension_count) is not supported for {}", architecture);
  }
  config.norm_eps = settings.real("attention.layer_norm_rms_epsilon");
  config.logit_cap = settings.real("final_logit_softcapping", 0);
  for (const auto* unused :
       {"vocab_size", "tensor_data_layout", "expert_count", "expert_used_count"})
    settings.ignore(unused);
  settings.refuse_unread();
  return config;
}

}  // namespace

ModelFiles read_gguf_model(const fs::path& file) {
  ModelFiles files;
  files.format = ModelFormat::Gguf;
  const GgufMetadata metadata = read_parts(file, files.store);
  files.config = read_config(metadata, files.store);
  files.read_tokenizer = [metadata] { return read_gguf_tokenizer(metadata); };
  return files;
}

}  // namespace lockstep
