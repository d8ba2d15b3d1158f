#include <cublas_v2.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "tests/cuda/on_cpu/arithmetic.hpp"
#include "tests/cuda/on_cpu/card.hpp"
#include "tests/cuda/on_cpu/memory.hpp"
#include "tests/cuda/on_cpu/streams.hpp"

// cuBLAS's product, with its documented rules for types, leading dimensions and alignment.

struct cublasContext {
  cudaStream_t stream = nullptr;
  cublasMath_t mode = CUBLAS_DEFAULT_MATH;
};

namespace cuda_on_cpu {
namespace {

size_t size_of(cudaDataType type) { return type == CUDA_R_64F ? 8 : type == CUDA_R_32F ? 4 : 2; }

// A column-major matrix, seen as `lines` lines of `length` values that run down or across it.
struct Lines {
  const void* data;
  cudaDataType type;
  int leading;
  bool run_down;
  int lines;
  int length;

  bool is_valid() const {
    const int rows = run_down ? length : lines;
    const int columns = run_down ? lines : length;
    if (rows < 0 || columns < 0 || leading < std::max(rows, 1)) return false;
    if (rows == 0 || columns == 0) return true;
    return reinterpret_cast<uintptr_t>(data) % size_of(type) == 0 &&
           is_on_device(data,
                        (static_cast<size_t>(leading) * (columns - 1) + rows) * size_of(type));
  }

  double at(size_t line, size_t i) const {
    const size_t index = run_down ? line * leading + i : i * leading + line;
    if (type == CUDA_R_64F) return static_cast<const double*>(data)[index];
    if (type == CUDA_R_32F) return static_cast<const float*>(data)[index];
    return (type == CUDA_R_16F ? from_f16 : from_bf16)(static_cast<const uint16_t*>(data)[index]);
  }

  // Line by line, rounded to `precision`.
  std::vector<double> values(lockstep::Precision precision) const {
    std::vector<double> all;
    all.reserve(static_cast<size_t>(lines) * length);
    for (int line = 0; line < lines; ++line) {
      for (int i = 0; i < length; ++i) {
        all.push_back(precision == lockstep::Precision::F64
                          ? at(line, i)
                          : lockstep::round_to(precision, static_cast<float>(at(line, i))));
      }
    }
    return all;
  }
};

bool is_supported(cudaDataType in, cudaDataType out, cublasComputeType_t arithmetic) {
  if (arithmetic == CUBLAS_COMPUTE_64F || arithmetic == CUBLAS_COMPUTE_64F_PEDANTIC)
    return in == CUDA_R_64F && out == CUDA_R_64F;
  if (in == CUDA_R_64F || out != CUDA_R_32F) return false;
  if (in == CUDA_R_16BF && card().architecture < 80) return false;
  return arithmetic != CUBLAS_COMPUTE_32F_FAST_TF32 || in == CUDA_R_32F;
}

// What the operands are rounded to. Emulation, which the environment can switch on unless the
// caller is pedantic, is made coarse here so that a test sees it.
lockstep::Precision rounding_for(cublasComputeType_t arithmetic, cublasMath_t mode,
                                 cudaDataType type) {
  using enum lockstep::Precision;
  if (arithmetic == CUBLAS_COMPUTE_32F_FAST_TF32) return Tf32;
  const bool is_pedantic = mode == CUBLAS_PEDANTIC_MATH && arithmetic != CUBLAS_COMPUTE_32F &&
                           arithmetic != CUBLAS_COMPUTE_64F;
  if (!is_pedantic && type == CUDA_R_64F && is_set_to("CUBLAS_EMULATE_DOUBLE_PRECISION", "1"))
    return F32;
  if (!is_pedantic && type == CUDA_R_32F && is_set_to("CUBLAS_EMULATE_SINGLE_PRECISION", "1"))
    return Bf16;
  return card().defect == Defect::WrongProducts ? F32 : F64;
}

template <typename Sum>
Sum dot(const double* a, const double* b, size_t length, bool on_tensor_cores) {
  Sum sum = 0;
  const size_t step = on_tensor_cores ? tensor_core_depth : 1;
  for (size_t first = 0; first < length; first += step) {
    const double products =
        std::inner_product(a + first, a + std::min(first + step, length), b + first, 0.0);
    sum = static_cast<Sum>(on_tensor_cores ? tensor_core_add(sum, products) : sum + products);
  }
  return sum;
}

template <typename Sum>
std::function<void()> product(const Lines& a, const Lines& b, const void* alpha, const void* beta,
                              void* c, size_t ldc, lockstep::Precision rounding) {
  const bool on_tensor_cores = size_of(a.type) == 2 || rounding == lockstep::Precision::Tf32;
  return [=, scale = *static_cast<const Sum*>(alpha), kept = *static_cast<const Sum*>(beta)] {
    const std::vector<double> rows = a.values(rounding);
    const std::vector<double> columns = b.values(rounding);
    const auto length = static_cast<size_t>(a.length);
    for (int column = 0; column < b.lines; ++column) {
      for (int row = 0; row < a.lines; ++row) {
        Sum& out = static_cast<Sum*>(c)[column * ldc + row];
        const Sum sum = dot<Sum>(rows.data() + row * length, columns.data() + column * length,
                                 length, on_tensor_cores);
        out = scale * sum + (kept == 0 ? 0 : kept * out);
      }
    }
  };
}

}  // namespace
}  // namespace cuda_on_cpu

using namespace cuda_on_cpu;

cublasStatus_t cublasCreate_v2(cublasHandle_t* handle) {
  if (card().defect == Defect::CublasCannotStart) return CUBLAS_STATUS_NOT_INITIALIZED;
  *handle = new cublasContext;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy_v2(cublasHandle_t handle) {
  cudaDeviceSynchronize();
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  handle->mode = mode;
  return CUBLAS_STATUS_SUCCESS;
}

const char* cublasGetStatusString(cublasStatus_t status) {
  switch (status) {
    case CUBLAS_STATUS_SUCCESS: return "success";
    case CUBLAS_STATUS_NOT_INITIALIZED: return "not initialised";
    case CUBLAS_STATUS_ALLOC_FAILED: return "out of memory";
    case CUBLAS_STATUS_INVALID_VALUE: return "invalid argument";
    case CUBLAS_STATUS_NOT_SUPPORTED: return "not supported";
  }
  return "unknown status";
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t a_form,
                            cublasOperation_t b_form, int m, int n, int k, const void* alpha,
                            const void* a, cudaDataType a_type, int lda, const void* b,
                            cudaDataType b_type, int ldb, const void* beta, void* c,
                            cudaDataType c_type, int ldc, cublasComputeType_t arithmetic,
                            cublasGemmAlgo_t /*algorithm*/) {
  const auto lock = lock_device();
  Queue* queue = handle != nullptr ? queue_of(handle->stream) : nullptr;
  if (queue == nullptr) return CUBLAS_STATUS_NOT_INITIALIZED;
  if (a_type != b_type || !is_supported(a_type, c_type, arithmetic))
    return CUBLAS_STATUS_NOT_SUPPORTED;
  const Lines rows{a, a_type, lda, a_form == CUBLAS_OP_T, m, k};
  const Lines columns{b, b_type, ldb, b_form == CUBLAS_OP_N, n, k};
  if (!rows.is_valid() || !columns.is_valid() || !Lines{c, c_type, ldc, true, n, m}.is_valid() ||
      place_of(alpha) == Place::Device || place_of(beta) == Place::Device)
    return CUBLAS_STATUS_INVALID_VALUE;
  const auto multiply = c_type == CUDA_R_64F ? product<double> : product<float>;
  queue->add(
      multiply(rows, columns, alpha, beta, c, ldc, rounding_for(arithmetic, handle->mode, a_type)));
  return CUBLAS_STATUS_SUCCESS;
}
