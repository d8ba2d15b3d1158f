#include "harness/conversion/gguf_layout.hpp"

#include "base/json_file.hpp"
#include "base/text.hpp"

namespace lockstep {
namespace {

using reference::CodedWeight;

// scripts/conversion_survey.py holds these to llama.cpp's own converter.
constexpr auto row_orders = std::to_array<std::pair<RowOrder, std::string_view>>({
    {RowOrder::Interleaved,
     "arcee granite granite_swa granitehybrid granitemoe llama olmo smollm3"},
    {RowOrder::Regrouped, "bloom gptneox qwen3next"},
    {RowOrder::AsQ, "jamba nemotron_h nemotron_h_moe"},
    {RowOrder::AsInSource,
     "afmoe beam chatglm cohere2 cohere2moe command-r deepseek2 deepseek32 dots1 ernie4_5 "
     "ernie4_5-moe exaone-moe exaone4 gemma gemma2 glm-dsa glm4 glm4moe gpt-oss gpt2 hunyuan-dense "
     "hy_v3 jais2 kolibri1 laguna lfm2 lfm2moe lfm3 mamba2 mellum minicpm3 nemotron olmo2 olmoe "
     "phi2 phi3 qwen2 qwen2moe qwen3 qwen35 qwen35moe qwen3moe seed_oss stablelm starcoder "
     "starcoder2"},
});

}  // namespace

GgufLayout::GgufLayout(const reference::Description& source, const GgufMetadata& metadata)
    : architecture(metadata.text("general.architecture").value_or("")),
      head_dim(head_dim_of(source)) {
  for (const auto& [own, names] : row_orders) {
    if (is_among(architecture, names)) order = own;
  }
  // This is how Granite's hybrids say that they have no RoPE.
  if (architecture == "granitehybrid" &&
      metadata.holds_only("granitehybrid.rope.scaling.finetuned", 0))
    order = RowOrder::AsQ;
  if (!architecture.starts_with("qwen35")) return;
  const Json settings = parse_python_json(source.settings);
  key_heads_ = field<size_t>(settings, "linear_num_key_heads", 0);
  value_heads_ = field<size_t>(settings, "linear_num_value_heads", 0);
  value_dim_ = field<size_t>(settings, "linear_value_head_dim", 0);
}

CodedWeight GgufLayout::as_in_gguf(const reference::NamedWeight& weight) const {
  const bool is_tiled = key_heads_ > 0 && weight.name.find("linear_attn") != std::string::npos &&
                        !weight.name.ends_with("norm.weight");
  const CodedWeight values = is_tiled ? with_value_heads_tiled(weight) : weight.values;
  if (weight.name.ends_with("A_log"))
    return transformed(values, [](double value) { return -std::exp(value); });
  return weight.adds_one ? transformed(values, [](double value) { return value + 1; }) : values;
}

// In transformers the value heads of one key head lie together. llama.cpp has the first of each,
// then the second of each, and so on. They are a tensor's last rows, or its columns.
CodedWeight GgufLayout::with_value_heads_tiled(const reference::NamedWeight& weight) const {
  const CodedWeight& values = weight.values;
  const bool by_column = values.rows == 1 || weight.name.ends_with("out_proj.weight");
  const size_t count = by_column ? values.cols : values.rows;
  const size_t size = count == value_heads_ ? 1 : value_dim_;
  if (count < value_heads_ * size || value_heads_ % key_heads_ != 0) return values;
  const auto source_of = [first = count - value_heads_ * size, size, keys = key_heads_,
                          share = value_heads_ / key_heads_](size_t index) {
    if (index < first) return index;
    const size_t head = (index - first) / size;
    return first + (head % keys * share + head / keys) * size + (index - first) % size;
  };
  if (!by_column) return with_rows_from(values, count, source_of);
  return reference::computed(values.rows, count, [values, source_of](RowRange rows) {
    const Matrix plain = values.decode(rows);
    Matrix tiled = plain;
    for (size_t row = rows.begin; row < rows.end; ++row) {
      for (size_t i = 0; i < plain.cols; ++i) tiled[row][i] = plain[row][source_of(i)];
    }
    return tiled;
  });
}

size_t head_dim_of(const reference::Description& source) {
  const Json own = parse_python_json(source.settings);
  const size_t heads = std::max<size_t>(field<size_t>(own, "num_attention_heads", 1), 1);
  return field(own, "head_dim", field<size_t>(own, "hidden_size", 0) / heads);
}

}  // namespace lockstep
