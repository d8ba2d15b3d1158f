#include "tests/fuzz/quantised.hpp"

#include <deque>

#include "base/json_file.hpp"
#include "reference/codecs/slips.hpp"
#include "reference/formats/checkpoint.hpp"

namespace lockstep::fuzz {

void use_quantised(std::string_view bytes) {
  const Json input = parse_json_object(bytes);
  TensorStore store;
  std::deque<std::string> contents;
  const Json tensors = field<Json>(input, "tensors");
  for (const auto& [name, entry] : tensors.items()) {
    // The digit 8 is a finite number in every type.
    contents.push_back(field(entry, "bytes", std::string(1024, '8')));
    store.add(
        name,
        {field<std::string>(entry, "type"), nullptr, field<std::vector<size_t>>(entry, "shape")},
        std::as_bytes(std::span(contents.back())), 0);
  }
  const reference::Checkpoint checkpoint(store, field<Json>(input, "config").dump());
  if (checkpoint.quantised().empty()) throw Error("it has no matrix");
  for (const auto& [name, tensor] : checkpoint.quantised()) {
    tensor.values.range();
    for (const Slip& slip : slips()) slip.misread(tensor.values).range();
  }
}

std::vector<std::string> quantised_checkpoints() {
  return {
      R"({"config":{"quant_method":"gptq","bits":3,"group_size":16},"tensors":{
        "m.qweight":{"type":"I32","shape":[3,32]},"m.qzeros":{"type":"I32","shape":[2,3]},
        "m.scales":{"type":"F16","shape":[2,32]}}})",
      R"({"config":{"quant_method":"awq","group_size":4},"tensors":{
        "m.qweight":{"type":"I32","shape":[8,2]},"m.qzeros":{"type":"I32","shape":[2,2]},
        "m.scales":{"type":"F16","shape":[2,16]}}})",
      R"({"config":{"quant_method":"fp8","weight_block_size":[2,4]},"tensors":{
        "m.0.weight":{"type":"F8_E4M3","shape":[2,3,6]},"m.0.k_scale":{"type":"F32","shape":[]},
        "m.0.weight_scale_inv":{"type":"F32","shape":[2,2,2]}}})",
      R"({"config":{"quant_method":"modelopt","quant_algo":"NVFP4"},"tensors":{
        "m.weight":{"type":"U8","shape":[2,16]},"m.weight_scale":{"type":"F8_E4M3","shape":[2,2]},
        "m.weight_scale_2":{"type":"F32","shape":[1]}}})",
      R"({"config":{"quant_method":"mxfp4"},"tensors":{
        "m_blocks":{"type":"U8","shape":[2,2,2,16]},"m_scales":{"type":"U8","shape":[2,2,2]}}})",
      R"({"config":{"quant_method":"mlx","bits":6,"group_size":8},"tensors":{
        "m.weight":{"type":"U32","shape":[2,3]},"m.scales":{"type":"BF16","shape":[2,2]},
        "m.biases":{"type":"BF16","shape":[2,2]}}})",
      R"({"config":{"quant_method":"compressed-tensors","format":"pack-quantized","config_groups":{
        "a":{"targets":["re:m"],"weights":{"num_bits":4,"strategy":"group","group_size":28,
        "symmetric":false}}}},"tensors":{"m.weight_packed":{"type":"I32","shape":[9,7]},
        "m.weight_shape":{"type":"U8","shape":[2]},"m.weight_scale":{"type":"F16","shape":[9,2]},
        "m.weight_zero_point":{"type":"I32","shape":[2,2]}}})",
      R"({"config":{"quant_method":"bitsandbytes"},"tensors":{"m.weight":{"type":"U8","shape":[9,1]},
        "m.weight.absmax":{"type":"F32","shape":[5]},"m.weight.quant_map":{"type":"F32","shape":[16]},
        "m.weight.quant_state.bitsandbytes__nf4":{"type":"U8","shape":[48],
        "bytes":"{\"quant_type\":\"nf4\",\"blocksize\":4,\"shape\":[3,6]}"}}})"};
}

}  // namespace lockstep::fuzz
