#pragma once

#include <functional>
#include <string_view>

#include "reference/codecs/coded_weight.hpp"
#include "reference/tensor/sheet.hpp"

namespace lockstep::reference {

struct AttentionShape;
struct Call;

// Matrix products in f64: out[r][o] is the sum over i of x[r][i] * weights[o][i], for the rows r of
// `out` and the rows o of the weights. This scalar code is the authority. Long jobs put a library
// in its place.
class Products {
 public:
  virtual ~Products() = default;

  virtual std::string_view name() const { return "scalar"; }
  virtual void multiply(const Matrix& x, const Matrix& weights, Matrix& out) const;
  // As reference::Multiply.
  virtual void multiply_sheets(Sheet left, Sheet right, Sheet out) const;
  // Decodes a few rows at a time, and so never holds a whole f64 matrix of weights.
  virtual void project(const Matrix& x, const CodedWeight& weight, size_t threads,
                       Matrix& out) const;
  // Attention and its scores as matrix products, if that is quicker than their formulas.
  virtual std::optional<Matrix> score(const AttentionShape& /*shape*/, const Call& /*call*/) const {
    return std::nullopt;
  }
  virtual std::optional<Matrix> attend(const AttentionShape& /*shape*/,
                                       const Call& /*call*/) const {
    return std::nullopt;
  }
};

extern const Products scalar_products;

// How the reference spends its time. Threads divide the outputs, so they never change a result.
struct Compute {
  size_t threads = 1;
  const Products* products = &scalar_products;

  void for_each(RowRange range, const std::function<void(size_t)>& task) const;
  // Shares out the rows of a weight, some dozens at a time.
  void for_each_tile(size_t rows, const std::function<void(RowRange)>& task) const;
};

}  // namespace lockstep::reference
