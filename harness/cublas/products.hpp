#pragma once

#include "harness/products/library.hpp"

namespace lockstep {

// The reference's products with weights, in f64 on a GPU. It shares no arithmetic and no copy of a
// weight with the cuda backend. Throws, saying why, unless that backend is available.
const reference::Products& cublas_products();

// The most that they hold on the device, whatever the model.
inline constexpr size_t cublas_products_bytes = size_t{3} << 29;

}  // namespace lockstep
