#include "base/error.hpp"
#include "cuda/backend.hpp"
#include "harness/cublas/products.hpp"

namespace lockstep {

const reference::Products& cublas_products() {
  throw Error("cublas products are not available: {}", cuda::why_unavailable());
}

}  // namespace lockstep
