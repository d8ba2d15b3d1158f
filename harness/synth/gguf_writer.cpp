#include "base/files.hpp"
#include "base/progress.hpp"
#include "harness/synth/random_model.hpp"
#include "harness/synth/vocabulary.hpp"
#include "model/family.hpp"
#include "model/gguf_rope.hpp"
#include "model/header_bytes.hpp"

namespace lockstep {
namespace {

struct Metadata {
  template <typename Value>
  void add(const std::string& key, GgufType type, const Value& value) {
    append_bytes(bytes, key);
    append_bytes(bytes, type);
    append_bytes(bytes, value);
    ++count;
  }
  void add_count(const std::string& key, size_t value) {
    add(key, GgufType::U32, static_cast<uint32_t>(value));
  }
  void add_real(const std::string& key, float value) { add(key, GgufType::F32, value); }
  void add_text(const std::string& key, const std::string& value) {
    add(key, GgufType::String, value);
  }

  template <typename Value>
  void add_list(const std::string& key, GgufType type, const std::vector<Value>& values) {
    add(key, GgufType::Array, type);
    append_bytes<uint64_t>(bytes, values.size());
    for (const Value& value : values) append_bytes(bytes, value);
  }

  std::string bytes;
  uint64_t count = 0;
};

void describe_rope(Metadata& metadata, const std::string& prefix, const ModelConfig& config) {
  const RopeConfig& rope = config.rope;
  metadata.add_count(prefix + "dimension_count", config.rotated());
  metadata.add_real(prefix + "freq_base", rope.theta);
  if (config.window_rope) metadata.add_real(prefix + "freq_base_swa", config.window_rope->theta);
  if (rope.scaling != RopeScaling::Linear && rope.scaling != RopeScaling::Yarn) return;
  metadata.add_text(prefix + "scaling.type", std::string(name_of(rope.scaling)));
  metadata.add_real(prefix + "scaling.factor", rope.factor);
  if (rope.scaling == RopeScaling::Yarn)
    metadata.add_count(prefix + "scaling.original_context_length", rope.original_context);
}

void describe_config(Metadata& metadata, const ModelConfig& config) {
  const Family& family = family_named(config.family);
  const std::string architecture(family.gguf_architecture);
  const std::string prefix = architecture + ".";
  metadata.add_text("general.architecture", architecture);
  metadata.add_count(prefix + "block_count", config.layers);
  metadata.add_count(prefix + "context_length", config.context);
  metadata.add_count(prefix + "embedding_length", config.hidden);
  metadata.add_count(prefix + "feed_forward_length", config.ffn);
  metadata.add_count(prefix + "vocab_size", config.vocab);
  metadata.add_count(prefix + "attention.head_count", config.heads);
  metadata.add_count(prefix + "attention.head_count_kv", config.kv_heads);
  metadata.add_count(prefix + "attention.key_length", config.head_dim);
  metadata.add_count(prefix + "attention.value_length", config.head_dim);
  metadata.add_real(prefix + "attention.layer_norm_rms_epsilon", config.norm_eps);
  // Where an absent key stands for a default, a feature that is off must be written as 0.
  if (config.window > 0 || family.gguf_window > 0)
    metadata.add_count(prefix + "attention.sliding_window", config.window);
  if (config.score_cap > 0 || family.gguf_score_cap > 0)
    metadata.add_real(prefix + "attn_logit_softcapping", config.score_cap);
  if (config.logit_cap > 0 || family.gguf_logit_cap > 0)
    metadata.add_real(prefix + "final_logit_softcapping", config.logit_cap);
  describe_rope(metadata, prefix + "rope.", config);
}

void describe_tokenizer(Metadata& metadata, const ToyVocabulary& vocabulary) {
  metadata.add_text("tokenizer.ggml.model", vocabulary.pieces.empty() ? "none" : "llama");
  if (vocabulary.pieces.empty()) return;
  enum TokenType : int32_t { Normal = 1, Unknown = 2, Control = 3, Byte = 6 };
  std::vector<int32_t> types = {Unknown, Control, Control};
  types.resize(ToyVocabulary::bytes_end, Byte);
  types.resize(vocabulary.pieces.size(), Normal);
  std::vector<float> scores(types.size());
  for (size_t id = 0; id < scores.size(); ++id) scores[id] = -static_cast<float>(id);
  metadata.add_list("tokenizer.ggml.tokens", GgufType::String, vocabulary.pieces);
  metadata.add_list("tokenizer.ggml.scores", GgufType::F32, scores);
  metadata.add_list("tokenizer.ggml.token_type", GgufType::I32, types);
  metadata.add_count("tokenizer.ggml.unknown_token_id", 0);
  metadata.add_count("tokenizer.ggml.bos_token_id", 1);
  metadata.add_count("tokenizer.ggml.eos_token_id", 2);
}

std::string header_of(const ModelRecipe& recipe, const std::vector<FileTensor>& tensors) {
  Metadata metadata;
  describe_config(metadata, recipe.config);
  describe_tokenizer(metadata, ToyVocabulary(recipe.config.vocab));
  std::string header = "GGUF";
  append_bytes<uint32_t>(header, 3);
  append_bytes<uint64_t>(header, tensors.size());
  append_bytes(header, metadata.count);
  header += metadata.bytes;
  uint64_t offset = 0;
  for (const FileTensor& tensor : tensors) {
    append_bytes(header, tensor.name);
    append_bytes(header, static_cast<uint32_t>(tensor.shape.size()));
    for (size_t axis = tensor.shape.size(); axis-- > 0;)
      append_bytes<uint64_t>(header, tensor.shape[axis]);
    append_bytes(header, info(tensor.type).gguf_id);
    append_bytes(header, offset);
    offset += tensor.bytes();
    offset += gguf_padding_after(offset).size();
  }
  return header += gguf_padding_after(header.size());
}

}  // namespace

void write_gguf(const ModelRecipe& recipe, const std::filesystem::path& file) {
  recipe.config.validate();
  std::vector<FileTensor> tensors = recipe.file_tensors(ModelFormat::Gguf);
  const size_t pairs = recipe.config.rotated() / 2;
  if (recipe.config.rope.scaling == RopeScaling::Llama3)
    tensors.push_back({"rope_freqs.weight", {pairs}, WeightType::F32, {}});
  Progress progress("writing the model");
  write_file(file, [&](std::ostream& out) {
    out << header_of(recipe, tensors);
    for (size_t i = 0; i < tensors.size(); ++i) {
      progress.update(static_cast<double>(i) / static_cast<double>(tensors.size()));
      recipe.write_values(out, tensors[i], ModelFormat::Gguf);
      std::string rest;
      if (tensors[i].parts.empty()) {
        for (const float divisor : llama3_divisors(recipe.config.rope, pairs))
          append_bytes(rest, divisor);
      }
      out << rest << gguf_padding_after(tensors[i].bytes());
    }
  });
}

}  // namespace lockstep
