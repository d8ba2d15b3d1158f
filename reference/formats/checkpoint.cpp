#include "reference/formats/checkpoint.hpp"

#include "engine/model/named.hpp"
#include "reference/formats/parts.hpp"

namespace lockstep::reference {
namespace {

using namespace formats;

using FormatReader = Found (*)(const Parts&, const Json&);

// By quant_method.
constexpr auto format_readers =
    std::to_array<Choice<FormatReader>>({{"awq", read_awq},
                                         {"bitsandbytes", read_bitsandbytes},
                                         {"compressed-tensors", read_compressed_tensors},
                                         {"fbgemm_fp8", read_fbgemm_fp8},
                                         {"fp8", read_fp8},
                                         {"gptq", read_gptq},
                                         {"mlx", read_mlx},
                                         {"modelopt", read_modelopt},
                                         {"mxfp4", read_mxfp4}});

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
    const FormatReader read =
        require_named(format_readers, method, "quantization_config's quant_method").value;
    for (const auto& [name, tensor] : store.tensors) {
      if (Found found = read(Parts(store, name, parts_), config))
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
    // Each expert has a static scale of its own, of which engines take the largest or each.
    for (Scheme& scheme : node.input_schemes) {
      if (weight->makeup.is_that_tensor || scheme.fixed_scales.empty()) continue;
      scheme = scheme.as_noise();
      if (scheme.float_type() != nullptr) scheme.fixed_scales.clear();
    }
  }
}

// modules.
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
