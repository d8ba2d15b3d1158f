#include <cublas_v2.h>
#include <cuda_runtime.h>
#include <gtest/gtest.h>

#include <numeric>

#include "cuda/kernels/instructions.cuh"
#include "cuda/runtime/device.hpp"
#include "cuda/table_cache.hpp"

// The stand-in for a GPU must show each kind of mistake that it is there for.
namespace lockstep::cuda {
namespace {

using cuda_on_cpu::Order;
using Floats = std::vector<float>;

constexpr unsigned threads = 64;

class CudaOnCpu : public ::testing::Test {
 protected:
  void TearDown() override { cuda_on_cpu::order = usual_order_; }

  cudaError_t start(void (*kernel)(float*), dim3 blocks = 1, size_t shared_bytes = 0) {
    const cudaLaunchConfig_t config{blocks, threads, shared_bytes, stream.get(), nullptr, 0};
    return cudaLaunchKernelEx(&config, kernel, out);
  }

  Floats results() {
    Floats values(threads);
    copy_and_wait(values.data(), out, threads * sizeof(float), stream.get());
    return values;
  }

  size_t nans_from(void (*kernel)(float*), Order order) {
    cuda_on_cpu::order = order;
    EXPECT_EQ(start(kernel), cudaSuccess);
    return std::ranges::count_if(results(), [](float value) { return std::isnan(value); });
  }

  Stream stream = make_stream();
  Buffer memory;
  float* out = memory.reserve<float>(threads);

 private:
  Order usual_order_ = cuda_on_cpu::order;
};

template <bool HasBarrier>
void broadcast_from_first_thread(float* out) {
  auto& value = shared_memory<float>();
  if (threadIdx.x == 0) value = 1;
  if (HasBarrier) __syncthreads();
  out[threadIdx.x] = value;
}

TEST_F(CudaOnCpu, AMissingBarrierShowsInOneOrder) {
  EXPECT_EQ(nans_from(broadcast_from_first_thread<true>, Order::Forward), 0);
  EXPECT_EQ(nans_from(broadcast_from_first_thread<true>, Order::Backward), 0);
  EXPECT_EQ(nans_from(broadcast_from_first_thread<false>, Order::Forward), 0);
  EXPECT_EQ(nans_from(broadcast_from_first_thread<false>, Order::Backward), threads - 1);
}

TEST_F(CudaOnCpu, FreshDeviceMemoryIsPoisoned) {
  EXPECT_EQ(nans_from([](float* /*out*/) {}, Order::Forward), threads);
}

TEST_F(CudaOnCpu, AShuffleStaysWithinItsWarp) {
  start([](float* to) { to[threadIdx.x] = __shfl_xor_sync(UINT_MAX, threadIdx.x, 17); });
  const Floats values = results();
  for (unsigned i = 0; i < threads; ++i) EXPECT_EQ(values[i], i ^ 17);
}

TEST_F(CudaOnCpu, ADivergentBarrierOrShuffleIsFatal) {
  const auto run = [&](void (*kernel)(float*)) { nans_from(kernel, Order::Forward); };
  const auto half_shuffle = [](float* /*out*/) {
    if (threadIdx.x % 2 == 0) __shfl_xor_sync(UINT_MAX, 0, 1);
  };
  const auto two_barriers = [](float* /*out*/) {
    if (threadIdx.x < 32) __syncthreads();
    if (threadIdx.x >= 32) __syncthreads();
  };
  EXPECT_DEATH(run(half_shuffle), "only some lanes");
  EXPECT_DEATH(run(two_barriers), "different barriers");
}

TEST_F(CudaOnCpu, StrayAccessesAreFatalUnderAddressSanitizer) {
#ifndef LOCKSTEP_SANITIZE
  GTEST_SKIP() << "needs LOCKSTEP_SANITIZE";
#endif
  const auto overread = [](float* to) { to[0] = to[threadIdx.x + 1]; };
  const auto shared_overread = [](float* to) {
    to[0] = dynamic_shared_memory<float>()[threadIdx.x];
  };
  EXPECT_DEATH((start(overread), results()), "heap-buffer-overflow");
  EXPECT_DEATH((start(shared_overread, 1, 252), results()), "heap-buffer-overflow");
  EXPECT_DEATH(*out = 1, "use-after-poison");
}

TEST_F(CudaOnCpu, RefusesWhatCudaRefuses) {
  const auto nothing = [](float* /*out*/) {};
  EXPECT_EQ(start(nothing, 0), cudaErrorInvalidConfiguration);
  EXPECT_EQ(start(nothing, {1, 65536}), cudaErrorInvalidConfiguration);
  EXPECT_EQ(start(nothing, 1, (48 << 10) + 1), cudaErrorInvalidValue);
  EXPECT_EQ(cudaMemsetAsync(out, 0, 4 * threads + 1, stream.get()), cudaErrorInvalidValue);
  EXPECT_EQ(cudaGetLastError(), cudaErrorInvalidValue);
}

TEST_F(CudaOnCpu, RefusesWhatCublasRefuses) {
  cublasHandle_t handle = nullptr;
  cublasCreate_v2(&handle);
  cublasSetStream_v2(handle, stream.get());
  const float one = 1;
  const auto multiply = [&](const float* a, int lda, cublasComputeType_t arithmetic) {
    return cublasGemmEx(handle, CUBLAS_OP_T, CUBLAS_OP_N, 2, 2, 4, &one, a, CUDA_R_32F, lda, out,
                        CUDA_R_32F, 4, &one, out + 32, CUDA_R_32F, 2, arithmetic,
                        CUBLAS_GEMM_DEFAULT);
  };
  EXPECT_EQ(multiply(out, 4, CUBLAS_COMPUTE_32F), CUBLAS_STATUS_SUCCESS);
  EXPECT_EQ(multiply(out, 3, CUBLAS_COMPUTE_32F), CUBLAS_STATUS_INVALID_VALUE);
  EXPECT_EQ(multiply(out, 61, CUBLAS_COMPUTE_32F), CUBLAS_STATUS_INVALID_VALUE);
  EXPECT_EQ(multiply(Floats(8).data(), 4, CUBLAS_COMPUTE_32F), CUBLAS_STATUS_INVALID_VALUE);
  EXPECT_EQ(multiply(out, 4, CUBLAS_COMPUTE_64F), CUBLAS_STATUS_NOT_SUPPORTED);
  cublasDestroy_v2(handle);
}

TEST_F(CudaOnCpu, ACopyReadsItsSourceAsLateAsItMay) {
  Floats source(threads, 1);
  copy(out, source.data(), threads * sizeof(float), stream.get());
  source[0] = 2;
  EXPECT_EQ(results()[0], 2);
}

// More tables than it has slots, with no wait in between.
TEST_F(CudaOnCpu, ATableMayChangeOnceItHasBeenAskedFor) {
  TableCache tables(stream.get());
  Floats table(1);
  for (unsigned i = 0; i < threads; ++i) {
    table[0] = static_cast<float>(i);
    copy(out + i, tables.on_device<float>(table), sizeof(float), stream.get());
  }
  Floats expected(threads);
  std::iota(expected.begin(), expected.end(), 0);
  EXPECT_EQ(results(), expected);
}

}  // namespace
}  // namespace lockstep::cuda
