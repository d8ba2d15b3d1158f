#pragma once

#include "engine/model/model_files.hpp"
#include "reference/ops/products.hpp"
#include "reports/model_comparison.hpp"

namespace lockstep {

struct ModelTensor {
  const ModelFiles& model;
  const TensorSpec& spec;
};

struct TensorComparison {
  double ratio = 0;  // error over limit
  std::optional<reports::ModelDifference> difference;
};

// Compares every value, allowing for both weight types and Q/K orders, and looks for the reason of
// a difference.
TensorComparison compare_tensor(const ModelTensor& source, const ModelTensor& conversion,
                                const reference::Compute& compute);

}  // namespace lockstep
