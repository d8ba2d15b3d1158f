#pragma once

#include <cublas_v2.h>

#include "cuda/runtime/device.hpp"
#include "model/precision.hpp"

namespace lockstep::cuda {

// cuBLAS is loaded on first use, so that the program starts where it is not installed.
class Cublas {
 public:
  // Throws, saying why, if the library cannot be loaded or started.
  Cublas(cudaStream_t stream, Precision precision);

  // Row-major, with `stride` values from one row to the next.
  struct Operand {
    const void* data;
    size_t rows;
    size_t stride;
  };

  // out[r][o] = sum over `depth` values of x[r][i] * weights[o][i]. Both operands are of the
  // precision's type, which for tf32 is f32. `out` is f64 if they are, and otherwise f32.
  void multiply(Operand x, Operand weights, size_t depth, void* out, size_t out_stride) const;

 private:
  Precision precision_;
  std::unique_ptr<cublasContext, cublasStatus_t (*)(cublasHandle_t)> handle_;
};

}  // namespace lockstep::cuda
