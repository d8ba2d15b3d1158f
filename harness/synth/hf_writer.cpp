#include "engine/model/json_file.hpp"
#include "harness/support/files.hpp"
#include "harness/support/progress.hpp"
#include "harness/synth/random_model.hpp"
#include "harness/synth/vocabulary.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr ModelFormat format = ModelFormat::HuggingFace;

Json config_json(const ModelRecipe& recipe) {
  const ModelConfig& config = recipe.config;
  const char* wide_type = recipe.type == WeightType::F32 ? "float32" : "float16";
  return {{"architectures", {"LlamaForCausalLM"}},
          {"model_type", config.family},
          {"num_hidden_layers", config.layers},
          {"hidden_size", config.hidden},
          {"intermediate_size", config.ffn},
          {"num_attention_heads", config.heads},
          {"num_key_value_heads", config.kv_heads},
          {"head_dim", config.head_dim},
          {"vocab_size", config.vocab},
          {"max_position_embeddings", config.context},
          {"hidden_act", name_of(config.activation)},
          {"rms_norm_eps", as_written(config.norm_eps)},
          {"rope_theta", as_written(config.rope_theta)},
          {"tie_word_embeddings", config.tied_output},
          {"torch_dtype", recipe.type == WeightType::BF16 ? "bfloat16" : wide_type},
          {"bos_token_id", 1},
          {"eos_token_id", 2}};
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

std::string shard_header(const ModelRecipe& recipe, std::span<const TensorSpec> specs) {
  Json json = {{"__metadata__", {{"format", "pt"}}}};
  size_t offset = 0;
  for (const TensorSpec& spec : specs) {
    const size_t end = offset + recipe.bytes_of(spec, format);
    json[spec.hf_name] = {{"dtype", info(recipe.type).safetensors_name},
                          {"shape", spec.shape},
                          {"data_offsets", {offset, end}}};
    offset = end;
  }
  std::string text = json.dump();
  text.append((8 - text.size() % 8) % 8, ' ');
  const uint64_t size = text.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof size) + text;
}

void write_weights(const ModelRecipe& recipe, const fs::path& folder, size_t shards) {
  const std::vector<TensorSpec> specs = recipe.stored_tensors();
  if (shards == 0 || shards > specs.size())
    throw Error("this model can have 1 to {} shards", specs.size());
  Progress progress("writing the model");
  Json index;
  size_t total = 0;
  for (size_t shard = 0; shard < shards; ++shard) {
    const size_t first = shard * specs.size() / shards;
    const size_t end = (shard + 1) * specs.size() / shards;
    const std::string name =
        shards == 1 ? "model.safetensors"
                    : fmt::format("model-{:05}-of-{:05}.safetensors", shard + 1, shards);
    write_file(folder / name, [&](std::ostream& out) {
      out << shard_header(recipe, std::span(specs).subspan(first, end - first));
      for (size_t i = first; i < end; ++i) {
        progress.update(static_cast<double>(i) / static_cast<double>(specs.size()));
        recipe.write_values(out, specs[i], format);
        index["weight_map"][specs[i].hf_name] = name;
        total += recipe.bytes_of(specs[i], format);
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
  if (fs::exists(folder) && !(fs::is_directory(folder) && fs::is_empty(folder))) {
    throw Error("'{}' exists already; name a new or empty folder", folder.string());
  }
  const PendingOutput output(folder);
  fs::create_directory(output.path());
  write_file(output.path() / "config.json", config_json(recipe).dump(2));
  const ToyVocabulary vocabulary(recipe.config.vocab);
  if (!vocabulary.pieces.empty())
    write_file(output.path() / "tokenizer.json", tokenizer_json(vocabulary).dump());
  write_weights(recipe, output.path(), shards);
  output.commit();
}

}  // namespace lockstep
