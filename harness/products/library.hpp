#pragma once

#include "reference/ops/products.hpp"

namespace lockstep {

// The reference's products from OpenBLAS, for long jobs. Scalar code checks a sample of each.
class LibraryProducts : public reference::Products {
 public:
  std::string_view name() const override { return "openblas"; }
  void multiply(const Matrix& x, const Matrix& weights, Matrix& out) const override;
  void multiply_sheets(reference::Sheet left, reference::Sheet right,
                       reference::Sheet out) const override;
  std::optional<Matrix> score(const reference::AttentionShape& shape,
                              const reference::Call& call) const override;
  std::optional<Matrix> attend(const reference::AttentionShape& shape,
                               const reference::Call& call) const override;
  // As `project_squares` below.
  virtual void project_squares(const Matrix& x, const reference::CodedWeight& weight,
                               size_t threads, Matrix& out) const;
};

extern const LibraryProducts openblas_products;
// The same, but it multiplies squares in f32. That is twice as fast and close enough for a noise,
// though the last digits differ by CPU, which a stored golden could not bear.
extern const LibraryProducts& quick_openblas_products;

// If they are those, the same with all the weights' products in f32. That is close enough where
// only the end of a whole forward pass is judged.
const reference::Products* in_f32(const reference::Products* products);

// As Products::multiply, on one thread.
void multiply_floats(std::span<const float> x, std::span<const float> weights, size_t inputs,
                     float* out);

// Shares out the rows of a weight. Each tile makes the library pack the inputs again, so they are
// few. Their number sets the last digits of a product, so by default it ignores the threads.
void for_each_large_tile(const reference::Compute& compute, size_t outputs,
                         const std::function<void(RowRange)>& task, size_t least_tiles = 4);

bool uses_library(const reference::Compute& compute);

// The product of `x`, which is not negative, with the squares of the weights. Noise needs it.
void project_squares(const reference::Compute& compute, const Matrix& x,
                     const reference::CodedWeight& weight, Matrix& out);

}  // namespace lockstep
