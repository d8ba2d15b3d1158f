#include "base/files.hpp"
#include "base/json_file.hpp"
#include "base/progress.hpp"
#include "harness/synth/random_model.hpp"
#include "harness/synth/vocabulary.hpp"
#include "model/family.hpp"
#include "model/header_bytes.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr ModelFormat as_folder = ModelFormat::HuggingFace;

Json rope_scaling_json(const RopeConfig& rope) {
  if (rope.scaling == RopeScaling::None) return nullptr;
  Json json = {{"rope_type", name_of(rope.scaling)}, {"factor", as_written(rope.factor)}};
  if (rope.scaling != RopeScaling::Linear)
    json["original_max_position_embeddings"] = rope.original_context;
  if (rope.scaling == RopeScaling::Llama3) {
    json["low_freq_factor"] = as_written(rope.slow_turns);
    json["high_freq_factor"] = as_written(rope.fast_turns);
  }
  return json;
}

// Every setting for which the family has a default of its own.
Json features_json(const ModelConfig& config, const Family& family) {
  const Json defaults = Json::parse(family.hf_defaults);
  const auto or_null = [](auto value) { return value > 0 ? Json(value) : Json(); };
  Json json = {{family.hf_activation_key(), name_of(config.activation)}};
  if (family.has_window) json["sliding_window"] = or_null(config.window);
  if (family.has_score_cap) json["attn_logit_softcapping"] = or_null(as_written(config.score_cap));
  if (family.has_logit_cap) json["final_logit_softcapping"] = or_null(as_written(config.logit_cap));
  if (defaults.contains("use_sliding_window"))
    json.update({{"use_sliding_window", config.window > 0}, {"max_window_layers", 0}});
  if (defaults.contains("query_pre_attn_scalar")) json["query_pre_attn_scalar"] = config.head_dim;
  if (config.window_rope) json["rope_local_base_freq"] = as_written(config.window_rope->theta);
  if (config.o_bias) json["attention_bias"] = true;
  if (config.ffn_bias) json["mlp_bias"] = true;
  if (config.unrotated > 0) {
    // transformers rounds the product down, so the share must not fall short.
    json["partial_rotary_factor"] = std::nextafter(
        static_cast<double>(config.rotated()) / static_cast<double>(config.head_dim), 1.0);
  }
  return json;
}

Json config_json(const ModelRecipe& recipe) {
  const ModelConfig& config = recipe.config;
  const char* wide_type = recipe.type == WeightType::F32 ? "float32" : "float16";
  const Family& family = family_named(config.family);
  Json json = {{"architectures", {family.hf_class}},
               {"model_type", config.family},
               {"num_hidden_layers", config.layers},
               {"hidden_size", config.hidden},
               {"intermediate_size", config.ffn},
               {"num_attention_heads", config.heads},
               {"num_key_value_heads", config.kv_heads},
               {"head_dim", config.head_dim},
               {"vocab_size", config.vocab},
               {"max_position_embeddings", config.context},

               {"rms_norm_eps", as_written(config.norm_eps)},
               {"rope_theta", as_written(config.rope.theta)},
               {"rope_scaling", rope_scaling_json(config.rope)},
               {"tie_word_embeddings", config.tied_output},
               {"torch_dtype", recipe.type == WeightType::BF16 ? "bfloat16" : wide_type},
               {"bos_token_id", 1},
               {"eos_token_id", 2},
               {"pad_token_id", nullptr}};
  json.update(features_json(config, family));
  return json;
}

Json tokenizer_json(const ToyVocabulary& vocabulary) {
  Json json = Json::parse(R"({
    "version": "1.0",
    "normalizer": {"type": "Sequence", "normalizers": [
      {"type": "Prepend", "prepend": "\u2581"},
      {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}]},
    "post_processor": {"type": "TemplateProcessing",
      "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
      "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 0}}],
      "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}}},
    "decoder": {"type": "Sequence", "decoders": [
      {"type": "Replace", "pattern": {"String": "\u2581"}, "content": " "},
      {"type": "ByteFallback"}, {"type": "Fuse"},
      {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
    "model": {"type": "BPE", "unk_token": "<unk>", "byte_fallback": true, "merges": []}})");
  for (size_t id = 0; id < vocabulary.pieces.size(); ++id)
    json["model"]["vocab"][vocabulary.pieces[id]] = id;
  for (const auto& [left, right] : vocabulary.merges)
    json["model"]["merges"].push_back(fmt::format("{} {}", left, right));
  for (size_t id = 0; id < ToyVocabulary::special_count; ++id) {
    json["added_tokens"].push_back({{"id", id},
                                    {"content", vocabulary.pieces[id]},
                                    {"special", true},
                                    {"single_word", false},
                                    {"lstrip", false},
                                    {"rstrip", false},
                                    {"normalized", false}});
  }
  return json;
}

std::string shard_header(std::span<const FileTensor> tensors) {
  Json json = {{"__metadata__", {{"format", "pt"}}}};
  size_t offset = 0;
  for (const FileTensor& tensor : tensors) {
    const size_t end = offset + tensor.bytes();
    json[tensor.name] = {{"dtype", info(tensor.type).safetensors_name},
                         {"shape", tensor.shape},
                         {"data_offsets", {offset, end}}};
    offset = end;
  }
  return safetensors_header(json.dump());
}

void write_weights(const ModelRecipe& recipe, const fs::path& folder, size_t shards) {
  const std::vector<FileTensor> tensors = recipe.file_tensors(as_folder);
  if (shards == 0 || shards > tensors.size())
    throw Error("this model can have 1 to {} shards", tensors.size());
  Progress progress("writing the model");
  Json index;
  size_t total = 0;
  for (size_t shard = 0; shard < shards; ++shard) {
    const size_t first = shard * tensors.size() / shards;
    const size_t end = (shard + 1) * tensors.size() / shards;
    const std::string name =
        shards == 1 ? "model.safetensors"
                    : fmt::format("model-{:05}-of-{:05}.safetensors", shard + 1, shards);
    write_file(folder / name, [&](std::ostream& out) {
      out << shard_header(std::span(tensors).subspan(first, end - first));
      for (size_t i = first; i < end; ++i) {
        progress.update(static_cast<double>(i) / static_cast<double>(tensors.size()));
        recipe.write_values(out, tensors[i], as_folder);
        index["weight_map"][tensors[i].name] = name;
        total += tensors[i].bytes();
      }
    });
  }
  index["metadata"]["total_size"] = total;
  if (shards > 1) write_file(folder / "model.safetensors.index.json", index.dump(2));
}

}  // namespace

void write_hf_folder(const ModelRecipe& recipe, const fs::path& folder, size_t shards) {
  recipe.config.validate();
  if (info(recipe.type).safetensors_name.empty()) {
    throw Error("a Hugging Face folder cannot hold {} weights; write a .gguf file",
                info(recipe.type).name);
  }
  const PendingOutput output = PendingOutput::new_folder(folder);
  write_file(output.path() / "config.json", config_json(recipe).dump(2));
  const ToyVocabulary vocabulary(recipe.config.vocab);
  if (!vocabulary.pieces.empty())
    write_file(output.path() / "tokenizer.json", tokenizer_json(vocabulary).dump());
  write_weights(recipe, output.path(), shards);
  output.commit();
}

}  // namespace lockstep
