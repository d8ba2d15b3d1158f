#pragma once

#include "reference/ops/products.hpp"

// A quick look at a product that is probably right: one pass over the weights in f32, where a full
// replay takes one in f64 for the values and another for the noise. docs/method.md has the
// argument.
namespace lockstep {

struct ScreenedProduct {
  const Matrix& x;
  const Matrix& squares;  // of x, as the noise takes them
  const reference::CodedWeight& weight;
  std::span<const double> bias;
  const Matrix& actual;
  double relative;  // the noise is at least this times the root of (terms + y²)
  double limit;     // on an error, and on a row's RMS, in units of the noise
  double rms_limit;
};

bool is_worth_screening(const reference::Compute& compute, const reference::CodedWeight& weight);

// Returns whether every value and row is sure to be within its limit. If so, `y` holds the product
// with its bias and `terms` the product of the squares, which is an estimate except near the limit.
bool screen(const ScreenedProduct& product, size_t threads, Matrix& y, Matrix& terms);

}  // namespace lockstep
