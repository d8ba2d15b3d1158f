#include <set>

#include "engine/model/error.hpp"
#include "engine/model/gguf_file.hpp"
#include "engine/model/model.hpp"
#include "engine/model/tokenizer/readers.hpp"

namespace lockstep {
namespace {

// The keys under an architecture's prefix. It remembers which were read, so that one that was not
// can be refused.
class Settings {
 public:
  Settings(const GgufMetadata& metadata, std::string_view architecture)
      : metadata_(metadata), prefix_(std::string(architecture) + ".") {}

  size_t count(std::string_view name) { return required(metadata_.count(key(name)), name); }
  size_t count(std::string_view name, size_t fallback) {
    return metadata_.count(key(name)).value_or(fallback);
  }
  float real(std::string_view name) {
    return static_cast<float>(required(metadata_.number(key(name)), name));
  }
  float real(std::string_view name, float fallback) {
    return static_cast<float>(metadata_.number(key(name)).value_or(fallback));
  }
  std::string_view text(std::string_view name, std::string_view fallback) {
    return metadata_.text(key(name)).value_or(fallback);
  }

  void ignore(std::string_view name) { key(name); }

  void refuse_unless(std::string_view name, double supported) {
    const double value = metadata_.number(key(name)).value_or(supported);
    if (value != supported) throw Error("{} = {} is not supported", key(name), value);
  }

  void refuse_unread() const {
    for (const std::string& key : metadata_.keys()) {
      if (key.starts_with(prefix_) && !read_.contains(key)) {
        throw Error("setting '{}' is not supported", key);
      }
    }
  }

 private:
  const std::string& key(std::string_view name) {
    return *read_.insert(prefix_ + std::string(name)).first;
  }

  template <typename Value>
  Value required(std::optional<Value> value, std::string_view name) {
    if (!value) throw Error("setting '{}' is missing", key(name));
    return *value;
  }

  const GgufMetadata& metadata_;
  std::string prefix_;
  std::set<std::string> read_;
};

void read_rope(Settings& settings, ModelConfig& config) {
  config.rope_theta = settings.real("rope.freq_base", 10000);
  settings.refuse_unless("rope.dimension_count", static_cast<double>(config.head_dim));
  const std::string_view scaling = settings.text("rope.scaling.type", "none");
  if (scaling != "none") throw Error("RoPE scaling '{}' is not supported", scaling);
}

ModelConfig read_config(const GgufMetadata& metadata, const TensorStore& store) {
  ModelConfig config;
  config.family = metadata.text("general.architecture").value_or("");
  if (config.family != "llama") {
    throw Error("architecture '{}' is not supported (supported: llama)", config.family);
  }
  if (metadata.count("split.count").value_or(1) > 1) {
    throw Error("split GGUF files are not supported");
  }
  const auto embedding = store.tensors.find("token_embd.weight");
  if (embedding == store.tensors.end() || embedding->second.shape.empty()) {
    throw Error("tensor 'token_embd.weight' is missing");
  }

  Settings settings(metadata, config.family);
  if (settings.count("expert_count", 0) > 0) {
    throw Error("mixtures of experts (expert_count) are not supported");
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
  config.norm_eps = settings.real("attention.layer_norm_rms_epsilon");
  config.tied_output = !store.tensors.contains("output.weight");
  read_rope(settings, config);

  settings.refuse_unless("attention.value_length", static_cast<double>(config.head_dim));
  settings.refuse_unless("attention.causal", 1);
  for (const auto* descriptive :
       {"vocab_size", "tensor_data_layout", "expert_used_count", "rope.scaling.finetuned"}) {
    settings.ignore(descriptive);
  }
  settings.refuse_unread();
  return config;
}

}  // namespace

ModelFiles read_gguf_model(const std::filesystem::path& file) {
  ModelFiles files;
  files.format = ModelFormat::Gguf;
  const GgufMetadata metadata = read_gguf(file, files.store);
  files.config = read_config(metadata, files.store);
  files.read_tokenizer = [metadata] { return read_gguf_tokenizer(metadata); };
  return files;
}

}  // namespace lockstep
