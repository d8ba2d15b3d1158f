#pragma once

#include <set>

#include "model/tensor_store.hpp"
#include "reference/graph/graph.hpp"

namespace lockstep::reference {

// A matrix that a checkpoint stores as levels and scales, or a stack of them.
struct QuantisedTensor {
  std::string name;           // that it had before
  std::vector<size_t> shape;  // [..., out, in]
  CodedWeight values;
  std::vector<Scheme> inputs = {};  // by which an engine may round what it multiplies
  bool was_transposed = false;      // the model has it as [..., in, out]
};

// A model's tensors as the numbers that they stand for.
class Checkpoint {
 public:
  // `quantisation` is the JSON of a quantization_config, or empty. Throws on a format that it does
  // not know, and on parts that are missing, not finite or of the wrong shape.
  Checkpoint(const TensorStore& tensors, std::string_view quantisation);

  const TensorStore& store;

  const std::map<std::string, QuantisedTensor>& quantised() const { return quantised_; }
  const QuantisedTensor* find_quantised(const std::string& name) const;
  // Whether a stored tensor is levels, scales or the like, and so no weight by itself.
  bool is_a_part(const std::string& name) const { return parts_.contains(name); }
  // AutoGPTQ gave a bias of zeros to every product that had none.
  bool is_idle_bias(const std::string& name) const;

  // Tells the nodes how an engine may round their inputs.
  void add_schemes(Graph& graph) const;

 private:
  void read_cache_scales(std::string_view quantisation);
  std::optional<Scheme> scheme_when_fused(const std::string& name) const;

  std::map<std::string, QuantisedTensor> quantised_;
  std::set<std::string> parts_;
  std::optional<Scheme> cache_;
  // By layer, then for Q, K and V.
  std::map<int, std::array<std::vector<double>, 3>> cache_scales_;
};

// A tensor's name without what PEFT or a model for several media puts around it, and without the
// prefix of the model's body, which some checkpoints lack.
std::string without_wrappers(std::string_view name);

// The first number in a tensor's name.
std::optional<int> layer_in_name(std::string_view name);

}  // namespace lockstep::reference
