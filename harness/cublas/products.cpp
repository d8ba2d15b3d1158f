#include "harness/cublas/products.hpp"

#include <mutex>

#include "base/error.hpp"
#include "cuda/backend.hpp"
#include "cuda/runtime/cublas.hpp"
#include "cuda/runtime/uploader.hpp"
#include "harness/cublas/dequantize.hpp"
#include "harness/products/spot_check.hpp"
#include "reference/codecs/dequantize.hpp"

namespace lockstep {
namespace {

// Weights pass through the device a part at a time and are not kept, so a model of any size can be
// judged on any GPU.
bool is_decoded_on_device(const reference::CodedWeight& weight) {
  const std::optional<Weight> tensor = weight.as_tensor();
  return tensor && has_kernels(tensor->type);
}

class DeviceProducts {
 public:
  void project(const Matrix& x, const Weight& weight, bool squares, size_t threads, Matrix& out) {
    const std::lock_guard lock(in_use_);
    const size_t most_rows = std::max<size_t>(most_values / std::max(x.cols, out.cols), 1);
    for (size_t first = out.rows.begin; first < out.rows.end; first += most_rows) {
      const size_t rows = std::min(most_rows, out.rows.end - first);
      auto* inputs = inputs_.reserve<double>(rows * x.cols);
      auto* results = results_.reserve<double>(rows * out.cols);
      cuda::copy_and_wait(inputs, x[first].data(), rows * x.cols * sizeof(double), stream_.get());
      multiply({inputs, rows, x.cols}, weight, squares, threads, results);
      cuda::copy_and_wait(out[first].data(), results, rows * out.cols * sizeof(double),
                          stream_.get());
    }
  }

 private:
  static constexpr size_t most_values = size_t{1} << 25;  // in any one buffer

  void multiply(cuda::Cublas::Operand x, const Weight& weight, bool squares, size_t threads,
                double* results) {
    const size_t most_rows = std::max<size_t>(most_values / weight.cols, 1);
    for (size_t first = 0; first < weight.rows; first += most_rows) {
      const Weight part{weight.type, std::min(most_rows, weight.rows - first), weight.cols,
                        weight.row(first).data()};
      std::byte* stored = stored_.reserve(part.bytes().size());
      auto* values = values_.reserve<double>(part.rows * part.cols);
      uploader_.upload(part, stored, part.row_bytes(), threads);
      dequantize_on_device(part.type, stored, part.rows * part.cols, squares, values,
                           stream_.get());
      cublas_.multiply(x, {values, part.rows, part.cols}, part.cols, results + first, weight.rows);
    }
  }

  std::mutex in_use_;
  cuda::Stream stream_ = cuda::make_stream();
  cuda::Cublas cublas_{stream_.get(), Precision::F64};
  cuda::Uploader uploader_{stream_.get()};
  cuda::Buffer inputs_;
  cuda::Buffer stored_;
  cuda::Buffer values_;
  cuda::Buffer results_;
};

void project_on_device(const Matrix& x, const Weight& weight, bool squares, size_t threads,
                       Matrix& out) {
  // Never destroyed: CUDA may have shut down before a static destructor runs.
  static auto* const device = new DeviceProducts;
  device->project(x, weight, squares, threads, out);
  const auto weights_of = [&](size_t output) {
    std::vector<double> values = reference::dequantize_row(weight, output);
    for (double& value : values) value *= squares ? value : 1;
    return values;
  };
  spot_check(
      "cuBLAS", out.rows, {0, weight.rows}, [&](size_t row) { return x[row]; }, weights_of,
      [&](size_t row, size_t output) { return out[row][output]; });
}

// Attention's products are small and many, and would spend their time on the bus, so they stay with
// OpenBLAS. So does a weight of several tensors, which the device cannot decode.
class CublasProducts final : public LibraryProducts {
 public:
  std::string_view name() const override { return "cublas"; }

  void project(const Matrix& x, const reference::CodedWeight& weight, size_t threads,
               Matrix& out) const override {
    if (!is_decoded_on_device(weight)) return LibraryProducts::project(x, weight, threads, out);
    project_on_device(x, *weight.as_tensor(), false, threads, out);
  }

  void project_squares(const Matrix& x, const reference::CodedWeight& weight, size_t threads,
                       Matrix& out) const override {
    if (!is_decoded_on_device(weight))
      return LibraryProducts::project_squares(x, weight, threads, out);
    project_on_device(x, *weight.as_tensor(), true, threads, out);
  }
};

}  // namespace

const reference::Products& cublas_products() {
  if (!cuda::available())
    throw Error("cublas products are not available: {}", cuda::why_unavailable());
  static const CublasProducts products;
  return products;
}

}  // namespace lockstep
