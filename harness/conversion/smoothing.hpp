#pragma once

#include <map>

#include "harness/conversion/weights.hpp"

namespace lockstep {

// Before they round, AWQ and SmoothQuant multiply a matrix's columns by factors, and divide the
// gain or the rows that make its input by the same. The model computes what it did.
class Smoothing {
 public:
  // Finds the factors in a quantised conversion of a model with the same settings.
  Smoothing(const reference::FamilyWeights& source, const reference::FamilyWeights& conversion);

  // How many inputs of products have them.
  size_t count() const { return count_; }
  // Gives the source's tensor the conversion's factors.
  void apply(TensorId id, ValuePair& pair) const;

 private:
  struct Factors {
    std::vector<double> of_rows;
    std::vector<double> of_columns;
  };

  std::optional<ValuePair> pair_at(TensorId id) const;
  void find(TensorId maker, const std::vector<Role>& readers);

  const reference::FamilyWeights& source_;
  const reference::FamilyWeights& conversion_;
  std::map<TensorId, TensorSpec> source_specs_, conversion_specs_;
  std::map<TensorId, Factors> factors_;
  size_t count_ = 0;
};

}  // namespace lockstep
