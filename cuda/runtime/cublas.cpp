#include "cuda/runtime/cublas.hpp"

#include <dlfcn.h>

#include "base/error.hpp"

namespace lockstep::cuda {
namespace {

// The header overloads this name.
using GemmEx = cublasStatus_t(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int,
                              const void*, const void*, cudaDataType, int, const void*,
                              cudaDataType, int, const void*, void*, cudaDataType, int,
                              cublasComputeType_t, cublasGemmAlgo_t);

void* open_library() {
  const std::string name = fmt::format("libcublas.so.{}", CUBLAS_VER_MAJOR);
  for (const std::string& path : {name, LOCKSTEP_CUDA_LIBRARY_DIR "/" + name}) {
    if (void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL)) return library;
  }
  throw Error("{} cannot be loaded; install cuBLAS, or add its folder to LD_LIBRARY_PATH", name);
}

struct Library {
  template <typename Function>
  Function* find(const char* name) const {
    void* address = dlsym(file, name);
    if (address == nullptr) throw Error("the installed cuBLAS lacks {}", name);
    return reinterpret_cast<Function*>(address);
  }

  void check(cublasStatus_t status, const char* doing) const {
    if (status == CUBLAS_STATUS_SUCCESS) return;
    if (status == CUBLAS_STATUS_ALLOC_FAILED)
      throw Error("the {} has too little memory for cuBLAS", device().name);
    throw Error("cuBLAS failed while {}: {}", doing, describe(status));
  }

  void* file = open_library();
  decltype(&cublasCreate_v2) create = find<decltype(cublasCreate_v2)>("cublasCreate_v2");
  decltype(&cublasDestroy_v2) destroy = find<decltype(cublasDestroy_v2)>("cublasDestroy_v2");
  decltype(&cublasSetStream_v2) set_stream =
      find<decltype(cublasSetStream_v2)>("cublasSetStream_v2");
  decltype(&cublasSetMathMode) set_math_mode =
      find<decltype(cublasSetMathMode)>("cublasSetMathMode");
  decltype(&cublasGetStatusString) describe =
      find<decltype(cublasGetStatusString)>("cublasGetStatusString");
  GemmEx* gemm = find<GemmEx>("cublasGemmEx");
};

const Library& library() {
  static const Library loaded;
  return loaded;
}

struct Arithmetic {
  cudaDataType operands;
  cublasComputeType_t compute;
  cublasMath_t mode;
};

// Unless it is told to be pedantic, cuBLAS lets environment variables replace f32 and f64 by
// emulations on tensor cores.
Arithmetic arithmetic_of(Precision precision) {
  switch (precision) {
    case Precision::F64: return {CUDA_R_64F, CUBLAS_COMPUTE_64F_PEDANTIC, CUBLAS_PEDANTIC_MATH};
    case Precision::Tf32: return {CUDA_R_32F, CUBLAS_COMPUTE_32F_FAST_TF32, CUBLAS_DEFAULT_MATH};
    case Precision::F16: return {CUDA_R_16F, CUBLAS_COMPUTE_32F, CUBLAS_DEFAULT_MATH};
    case Precision::Bf16: return {CUDA_R_16BF, CUBLAS_COMPUTE_32F, CUBLAS_DEFAULT_MATH};
    default: return {CUDA_R_32F, CUBLAS_COMPUTE_32F_PEDANTIC, CUBLAS_PEDANTIC_MATH};
  }
}

}  // namespace

Cublas::Cublas(cudaStream_t stream, Precision precision)
    : precision_(precision), handle_(nullptr, library().destroy) {
  cublasHandle_t handle = nullptr;
  library().check(library().create(&handle), "starting");
  handle_.reset(handle);
  library().check(library().set_stream(handle, stream), "choosing a stream");
  library().check(library().set_math_mode(handle, arithmetic_of(precision).mode),
                  "choosing its arithmetic");
}

// To cuBLAS, which is column-major, this is out = weights^T x.
void Cublas::multiply(Operand x, Operand weights, size_t depth, void* out,
                      size_t out_stride) const {
  const Arithmetic arithmetic = arithmetic_of(precision_);
  const cudaDataType type = arithmetic.operands;
  const auto call = [&](auto one, cudaDataType out_type) {
    const decltype(one) zero = 0;
    return library().gemm(handle_.get(), CUBLAS_OP_T, CUBLAS_OP_N, static_cast<int>(weights.rows),
                          static_cast<int>(x.rows), static_cast<int>(depth), &one, weights.data,
                          type, static_cast<int>(weights.stride), x.data, type,
                          static_cast<int>(x.stride), &zero, out, out_type,
                          static_cast<int>(out_stride), arithmetic.compute, CUBLAS_GEMM_DEFAULT);
  };
  library().check(type == CUDA_R_64F ? call(1.0, type) : call(1.0F, CUDA_R_32F), "multiplying");
}

}  // namespace lockstep::cuda
