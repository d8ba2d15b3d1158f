#pragma once

#include "reference/programs/machine.hpp"
#include "reference/tensor/view.hpp"

namespace lockstep::reference {

// Writes a program for one token, a formula at a time.
class Sketch {
 public:
  struct Tensor {
    size_t buffer = 0;
    View view;

    Tensor as(const View& other) const { return {buffer, other}; }
  };

  // Of the node that has this index and `size` values.
  Tensor input(size_t node, size_t size, Dtype dtype, const View& view);
  Tensor values(std::vector<double> all, const View& view);
  Tensor weight(std::shared_ptr<const AssembledWeight> values, const View& view);
  Tensor constant(double value) { return values({value}, {}); }
  Tensor zeros(const Extents& shape);
  // The type of the results from now on.
  void compute_in(Dtype dtype) { dtype_ = dtype; }

  // Value by value. A shorter axis repeats, as in ggml.
  Tensor map(std::string_view primitive, const std::vector<Tensor>& inputs);
  Tensor map(std::string_view primitive, const Tensor& x, double y) {
    return map(primitive, {x, constant(y)});
  }
  void copy(const Tensor& from, const Tensor& to) { map_into("copy", to, {from}); }
  // Along the first axis, which has `length` values in the result. The other axes of an input may
  // be of size 1.
  Tensor along(std::string_view primitive, size_t length, const std::vector<Tensor>& inputs);
  void along_into(std::string_view primitive, const Tensor& out, const std::vector<Tensor>& inputs);

  // Throws if a step does not fit its buffers.
  BoundProgram finish(const Tensor& result, Dtype dtype, std::string as_json) &&;
  const std::vector<size_t>& nodes() const { return nodes_; }

 private:
  void map_into(std::string_view primitive, const Tensor& out, std::vector<Tensor> inputs);

  std::vector<Buffer> buffers_{1};
  std::vector<ProgramStep> steps_;
  std::vector<size_t> nodes_;
  std::vector<std::shared_ptr<const AssembledWeight>> weights_;
  Dtype dtype_ = Dtype::OfEngine;
};

}  // namespace lockstep::reference
