#include "reference/formats/checkpoint.hpp"

#include "base/named.hpp"
#include "model/settings.hpp"
#include "reference/formats/parts.hpp"

namespace lockstep::reference {
namespace {

using namespace formats;

struct Format {
  std::string_view name;  // its quant_method
  Found (*read)(const Parts&, const Json&);
  std::string_view reproduced;  // the settings that `read` follows
  // Those that tell how the weights were found, which kernel to use, or what the tensors show.
  std::string_view harmless = {};
};

constexpr std::string_view harmless_in_any_format =
    "quant_method modules_to_not_convert modules_to_convert ignored_layers ignore dequantize";
// AWQ's settings in transformers derive from GPTQ's.
constexpr std::string_view harmless_in_gptq_and_awq =
    "sym damp_percent damp_auto_increment true_sequential static_groups act_group_aware mse "
    "dataset tokenizer batch_size model_seqlen pad_token_id max_input_length cache_block_outputs "
    "block_name_to_quantize module_name_preceding_first_block modules_in_block_to_quantize lm_head "
    "meta backend pack_dtype=\"int32\" pack_impl use_exllama disable_exllama exllama_config "
    "use_cuda_fp16 model_name_or_path model_file_base_name method do_fuse fuse_max_seq_len "
    "modules_to_fuse zero_point";

constexpr auto known_formats = std::to_array<Format>({
    {"awq", read_awq, "bits w_bit group_size q_group_size version format checkpoint_format",
     harmless_in_gptq_and_awq},
    {"bitsandbytes", read_bitsandbytes, "llm_int8_threshold",
     "load_in_4bit load_in_8bit _load_in_4bit _load_in_8bit llm_int8_skip_modules "
     "llm_int8_enable_fp32_cpu_offload bnb_4bit_compute_dtype bnb_4bit_quant_type "
     "bnb_4bit_use_double_quant bnb_4bit_quant_storage"},
    {"compressed-tensors", read_compressed_tensors, "config_groups format kv_cache_scheme",
     "quantization_status global_compression_ratio version run_compressed use_optimized_inference "
     "sparsity_config"},
    {"fbgemm_fp8", read_fbgemm_fp8, "activation_scale_ub"},
    {"fp8", read_fp8, "activation_scheme weight_block_size kv_cache_scheme",
     "fmt scale_fmt expert_dtype=\"fp8\""},
    {"gptq", read_gptq, "bits group_size desc_act format checkpoint_format dynamic",
     harmless_in_gptq_and_awq},
    {"mlx", read_mlx, "bits group_size mode"},
    {"modelopt", read_modelopt,
     "quant_algo quantized_layers kv_cache_quant_algo=\"FP8\" kv_cache_scheme group_size",
     "exclude_modules producer config_groups pre_quant_scale"},
    {"mxfp4", read_mxfp4, ""},
});

void require_known(const Format& format, const Json& all, const TensorStore& store) {
  Json config = all;
  // MLX gives a module settings of its own under its path.
  for (const auto& [key, own] : all.items()) {
    const bool is_a_module =
        key.find('.') != std::string::npos || store.tensors.contains(key + ".weight");
    if (format.name != "mlx" || !is_a_module) continue;
    if (own.is_object()) require_known_settings(own, {format.reproduced});
    config.erase(key);
  }
  require_known_settings(config, {format.reproduced, format.harmless, harmless_in_any_format});
  // Zeros among dense weights need no reading of their own.
  if (const Json sparsity = field(config, "sparsity_config", Json::object());
      field<std::string>(sparsity, "format", "dense") != "dense")
    throw Error("setting 'sparsity_config' is not supported as {}", sparsity["format"].dump());
}

std::string_view last_word_of(std::string_view name) { return name.substr(name.rfind('.') + 1); }

// A described model passes over the tensors that it has no use for, which must not happen to these.
bool looks_like_a_part(std::string_view name) {
  const std::string_view word = last_word_of(name);
  return word.starts_with("weight_") || word.ends_with("_scale_inv") || word == "qweight" ||
         word == "scales" || word == "global_scale" || word == "pre_quant_scale" || word == "SCB";
}

}  // namespace

Checkpoint::Checkpoint(const TensorStore& tensors, std::string_view quantisation) : store(tensors) {
  if (quantisation.empty()) return;
  const Json config = parse_json_object(quantisation);
  const auto method = field<std::string>(config, "quant_method");
  try {
    const Format& format =
        require_named(known_formats, method, "quantization_config's quant_method");
    concerning("quantization_config", [&] { require_known(format, config, store); });
    for (const auto& [name, tensor] : store.tensors) {
      if (Found found = format.read(Parts(store, name, parts_), config))
        quantised_.insert_or_assign(found->name, *found);
    }
    read_cache_scales(quantisation);
  } catch (const Unsupported& error) {
    throw Error("{}", error.what());  // no graph from elsewhere would help
  }
  for (const auto& [name, tensor] : store.tensors) {
    if (looks_like_a_part(name) && !is_a_part(name))
      throw Error("tensor '{}' is no part of any matrix that is stored as {} stores them", name,
                  method);
  }
}

void Checkpoint::read_cache_scales(std::string_view quantisation) {
  const Json config = parse_json_object(quantisation);
  if (field<std::string>(config, "quant_method") == "compressed-tensors" &&
      has_field(config, "kv_cache_scheme")) {
    cache_ = scheme_of_arguments(config["kv_cache_scheme"]);
  } else if (has_field(config, "kv_cache_scheme") || has_field(config, "kv_cache_quant_algo")) {
    cache_ = parse_scheme("fp8:tensor:scale=1");
  }
  for (const auto& [name, tensor] : store.tensors) {
    const std::string_view word = last_word_of(name);
    const std::optional<int> layer = layer_in_name(name);
    const bool is_of_cache =
        word == "q_scale" || word == "k_scale" || word == "v_scale" || word == "kv_scale";
    if (!is_of_cache || !layer) continue;
    const std::vector<double> scales = Parts(store, name, parts_).list(name);
    if (std::ranges::min(scales) <= 0) throw Error("tensor '{}' must be above 0", name);
    for (const char letter : word.substr(0, word.find('_')))
      cache_scales_[*layer][std::string_view("qkv").find(letter)] = scales;
    if (!cache_) cache_ = parse_scheme("fp8:tensor:scale=1");
  }
}

const QuantisedTensor* Checkpoint::find_quantised(const std::string& name) const {
  const auto found = quantised_.find(name);
  return found == quantised_.end() ? nullptr : &found->second;
}

bool Checkpoint::is_idle_bias(const std::string& name) const {
  if (!name.ends_with(".bias") || !quantised_.contains(name.substr(0, name.rfind('.')) + ".weight"))
    return false;
  const Elements values(store.tensors.at(name));
  for (size_t i = 0; i < values.size(); ++i) {
    if (values[i] != 0) return false;
  }
  return true;
}

// vLLM joins Q, K and V, and the gate and up projections, into one matrix each. If they are in FP8
// with one scale each, it rounds them again to the largest of those scales.
std::optional<Scheme> Checkpoint::scheme_when_fused(const std::string& name) const {
  const auto scale_of = [&](const std::string& tensor) {
    const QuantisedTensor* own = find_quantised(tensor);
    const ScaledLevels* levels = own != nullptr ? own->values.makeup.scaled.get() : nullptr;
    const bool has_one = levels != nullptr && levels->type == "fp8" &&
                         levels->scales.rows * levels->scales.cols == 1;
    return has_one ? levels->scales.row(0)[0] : 0;
  };
  for (const std::string_view group : {".q_proj. .k_proj. .v_proj.", ".gate_proj. .up_proj."}) {
    const auto words = split(group, " ");
    const auto own = std::ranges::find_if(
        words, [&](std::string_view word) { return name.find(word) != std::string::npos; });
    if (own == words.end() || !(scale_of(name) > 0)) continue;
    double largest = 0;
    for (const std::string_view word : words)
      largest = std::max(largest, scale_of(replace_all(name, *own, word)));
    if (largest == scale_of(name)) return std::nullopt;
    Scheme scheme = parse_scheme("fp8:channel");
    scheme.fixed_scales = {largest};
    scheme.narrow_type = &half_float;  // in which it expands them first
    return scheme;
  }
  return std::nullopt;
}

void Checkpoint::add_schemes(Graph& graph) const {
  for (Node& node : graph) {
    if (cache_ && reads_cache(node.op)) {
      node.cache_schemes.assign(3, *cache_);
      const auto scales = cache_scales_.find(node.site.layer);
      for (size_t i = 0; i < 3 && scales != cache_scales_.end(); ++i) {
        if (!scales->second[i].empty()) node.cache_schemes[i].fixed_scales = scales->second[i];
      }
    }
    const CodedWeight* weight = large_weights(node.op);
    const QuantisedTensor* tensor =
        weight != nullptr ? find_quantised(weight->makeup.tensor) : nullptr;
    if (tensor == nullptr) continue;
    node.input_schemes = tensor->inputs;
    node.weight_scheme = scheme_when_fused(weight->makeup.tensor);
    if (node.weight_scheme && !weight->makeup.is_that_tensor) {
      node.weight_scheme->fixed_scales.clear();
      node.weight_scheme = node.weight_scheme->as_noise();
    }
    // Each expert has a static scale of its own, of which engines take the largest or each.
    for (Scheme& scheme : node.input_schemes) {
      if (weight->makeup.is_that_tensor || scheme.fixed_scales.empty()) continue;
      scheme = scheme.as_noise();
      if (scheme.float_type() != nullptr) scheme.fixed_scales.clear();
    }
  }
}

std::string without_wrappers(std::string_view name) {
  std::string plain = replace_all(replace_all(name, "language_model.", ""), ".base_layer", "");
  for (const std::string_view prefix :
       {"base_model.", "model.", "model.", "model.", "transformer."}) {
    if (plain.starts_with(prefix)) plain.erase(0, prefix.size());
  }
  return plain;
}

std::optional<int> layer_in_name(std::string_view name) {
  constexpr size_t most_digits = 6;
  for (const std::string_view word : split(name, ".")) {
    if (word.size() <= most_digits &&
        word.find_first_not_of("0123456789") == std::string_view::npos)
      return static_cast<int>(parse_count(word, "a layer"));
  }
  return std::nullopt;
}

}  // namespace lockstep::reference
