#pragma once

#include <memory>
#include <span>

#include "reference/codecs/coded_weight.hpp"
#include "reference/codecs/elements.hpp"

namespace lockstep::reference {

class AssembledWeight;

// Values of a weight, picked in row-major order of `shape`.
struct WeightView {
  // Throws if it reaches past the weight's end.
  WeightView(std::shared_ptr<const AssembledWeight> of, size_t first, std::vector<size_t> extents,
             std::vector<size_t> distances);

  size_t size() const;
  // Its values from index `first` on.
  void read(size_t first, std::span<double> out) const;
  // With rows of `cols` values, which must divide its size.
  CodedWeight as_matrix(size_t cols) const;

  std::shared_ptr<const AssembledWeight> weight;
  size_t offset;
  std::vector<size_t> shape;
  std::vector<size_t> strides;
};

// A flat list of values: one of a checkpoint's tensors, or views of other weights, end to end. This
// is how a graph refers to tensors that transformers stacks, splits or reorders as it loads them.
class AssembledWeight {
 public:
  // Throws on a type that it cannot read.
  AssembledWeight(std::string name, const StoredTensor& tensor);
  AssembledWeight(std::string name, CodedWeight quantised);
  explicit AssembledWeight(std::vector<WeightView> parts);

  size_t size() const { return size_; }
  // Every `stride`th value from `first` on.
  void read(size_t first, size_t stride, std::span<double> out) const;
  // The values from `first` on, if they are whole rows of one tensor.
  std::optional<CodedWeight> rows_as_stored(size_t first, size_t rows, size_t cols) const;

  bool is_one_tensor() const { return parts_.empty(); }
  const std::string& first_tensor() const { return name_; }

 private:
  size_t part_at(size_t index) const;
  void read_quantised(size_t first, size_t stride, std::span<double> out) const;
  std::optional<Weight> as_tensor(size_t first, size_t rows, size_t cols) const;

  size_t size_ = 0;
  size_t depth_ = 0;
  std::string name_;
  const StoredTensor* tensor_ = nullptr;
  std::optional<Elements> elements_;  // of that tensor
  CodedWeight quantised_;
  std::vector<WeightView> parts_;
  std::vector<size_t> starts_;  // of the parts
};

}  // namespace lockstep::reference
