#pragma once

#include "model/model_files.hpp"
#include "reference/formats/adapter.hpp"
#include "reference/formats/checkpoint.hpp"

namespace lockstep::reference {

// The weights of a built-in family as the reference reads them: in any format, and with any
// adapter.
class FamilyWeights {
 public:
  // Both must outlive it.
  explicit FamilyWeights(const ModelFiles& of_model, const Adapter* adapter = nullptr)
      : files(of_model), checkpoint(of_model.store, of_model.quantisation), adapter_(adapter) {}

  const ModelFiles& files;
  const Checkpoint checkpoint;

  // Null if it is stored as one tensor, or not at all.
  const QuantisedTensor* find_quantised(const TensorSpec& spec) const;
  // With its rows in the file's order. Throws if it is missing or has another shape.
  CodedWeight bind(const TensorSpec& spec) const;
  std::vector<std::string> unused_tensors() const;
  // Throws unless the tensors are just those that the configuration and the adapter need.
  void require_complete() const;

 private:
  CodedWeight stored_whole(const TensorSpec& spec) const;

  const Adapter* adapter_;
};

}  // namespace lockstep::reference
