#pragma once

#include "harness/conversion/values.hpp"
#include "reference/families/weights.hpp"

namespace lockstep {

// A tensor of a built-in family.
struct ModelTensor {
  const reference::FamilyWeights& model;
  const TensorSpec& spec;
};

// As both models mean them, whatever their Q/K orders and gain offsets.
ValuePair pair_of(const ModelTensor& source, const ModelTensor& conversion);

// Compares every value, and looks for the reason of a difference. `adjust` may change the source's
// values first.
ValuePair::Result compare_tensor(const ModelTensor& source, const ModelTensor& conversion,
                                 const reference::Compute& compute,
                                 const std::function<void(ValuePair&)>& adjust);

}  // namespace lockstep
