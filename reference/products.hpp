#pragma once

#include <functional>
#include <string_view>

#include "engine/model/weight.hpp"
#include "reference/matrix.hpp"

namespace lockstep::reference {

// A way to compute out[r][o] = sum over i of x[r][i] * weights[o][i], in f64, for the rows r of
// `out` and the rows o of `weights`.
struct Products {
  std::string_view name;
  void (*multiply)(const Matrix& x, const Matrix& weights, Matrix& out);
};

extern const Products scalar_products;    // the authority
extern const Products openblas_products;  // for long jobs

// How the reference spends its time. Threads divide the outputs, so they never change a result.
struct Compute {
  size_t threads = 1;
  const Products* products = &scalar_products;

  void for_each(RowRange range, const std::function<void(size_t)>& task) const;

  // Hands out the weight's rows a few at a time, so that no whole f64 matrix is ever held.
  void for_each_tile(const Weight& weight, const std::function<void(Matrix&)>& task) const;
};

}  // namespace lockstep::reference
