#include "reference/families/weights.hpp"

#include "base/error.hpp"

namespace lockstep::reference {

const QuantisedTensor* FamilyWeights::find_quantised(const TensorSpec& spec) const {
  const std::string& name = spec.name(files.format);
  const QuantisedTensor* own = checkpoint.find_quantised(name);
  const bool is_tied = own == nullptr && spec.id.role == Role::Output && files.config.tied_output &&
                       !files.store.tensors.contains(name);
  return is_tied ? checkpoint.find_quantised(tensor_specs(files.config).front().hf_name) : own;
}

CodedWeight FamilyWeights::stored_whole(const TensorSpec& spec) const {
  if (const QuantisedTensor* tensor = find_quantised(spec)) {
    if (tensor->shape == spec.stored_shape()) return tensor->values;
    throw Error("tensor '{}' holds a matrix of shape [{}] where the configuration needs [{}]",
                tensor->name, fmt::join(tensor->shape, ", "), fmt::join(spec.stored_shape(), ", "));
  }
  TensorSpec whole = spec;
  whole.shape = spec.stored_shape();
  whole.first = 0;
  return files.bind(whole);
}

CodedWeight FamilyWeights::bind(const TensorSpec& spec) const {
  if (spec.shape.size() == 1) return files.bind(spec);
  CodedWeight weight = stored_whole(spec).part({spec.first, spec.first + spec.rows()});
  weight.makeup.tensor = spec.hf_name;
  weight.makeup.is_that_tensor = true;
  if (adapter_ == nullptr) return weight;
  if (files.qk_order() == QkOrder::Halves || !spec.follows_qk_order())
    return adapter_->applied_to(weight);
  std::vector<size_t> sources(spec.rows());
  for (size_t row = 0; row < sources.size(); ++row)
    sources[stored_index(spec, files.config, files.qk_order(), row)] = row;
  return adapter_->applied_to(weight, [sources](size_t row) { return sources[row]; });
}

std::vector<std::string> FamilyWeights::unused_tensors() const {
  std::vector<std::string> unused = files.unused_tensors();
  std::erase_if(unused, [&](const std::string& name) {
    return checkpoint.is_a_part(name) || checkpoint.is_idle_bias(name);
  });
  std::set<std::string> needed;
  for (const TensorSpec& spec : tensor_specs(files.config)) needed.insert(spec.hf_name);
  for (const auto& [name, tensor] : checkpoint.quantised()) {
    if (!needed.contains(name)) unused.push_back(name);
  }
  return unused;
}

void FamilyWeights::require_complete() const {
  for (const TensorSpec& spec : tensor_specs(files.config)) bind(spec);
  if (const auto unused = unused_tensors(); !unused.empty())
    throw Unsupported("tensor '{}' belongs to a feature that is not supported", unused.front());
  if (adapter_ != nullptr) adapter_->require_all_applied();
}

}  // namespace lockstep::reference
