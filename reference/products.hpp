#pragma once

#include <functional>
#include <string_view>

#include "engine/model/weight.hpp"
#include "reference/matrix.hpp"

namespace lockstep::reference {

// The noise model needs the product with the weights' squares.
enum class Weights { AsTheyAre, Squared };

// A way to compute out[r][o] = sum over i of x[r][i] * weights[o][i], in f64, for the rows r of
// `out` and the rows o of the weights.
struct Products {
  std::string_view name;
  void (*multiply)(const Matrix& x, const Matrix& weights, Matrix& out);
  // For stored weights. Without it, they go through `multiply` a few rows at a time.
  void (*project)(const Matrix& x, const Weight& weight, Weights form, size_t threads,
                  Matrix& out) = nullptr;
};

extern const Products scalar_products;    // the authority
extern const Products openblas_products;  // for long jobs

// How the reference spends its time. Threads divide the outputs, so they never change a result.
struct Compute {
  size_t threads = 1;
  const Products* products = &scalar_products;
  // OpenBLAS may multiply squares in f32, at twice the speed. Their last digits then differ by CPU.
  bool allows_rough_squares = false;

  void for_each(RowRange range, const std::function<void(size_t)>& task) const;

  // Never holds a whole f64 matrix of weights.
  void project(const Matrix& x, const Weight& weight, Weights form, Matrix& out) const;
};

}  // namespace lockstep::reference
