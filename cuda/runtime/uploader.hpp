#pragma once

#include <array>

#include "cuda/runtime/device.hpp"
#include "model/weight.hpp"

namespace lockstep::cuda {

// Copies weights to the device. Threads fill one pinned buffer while the other crosses the bus,
// which is several times quicker than CUDA's own copy from a mapped file.
class Uploader {
 public:
  explicit Uploader(cudaStream_t stream) : stream_(stream) {}

  // In the stream's order. Each row takes `pitch` bytes, and is padded with zeros.
  void upload(const Weight& weight, std::byte* to, size_t pitch, size_t threads);

 private:
  struct Stage {
    Buffer memory{Buffer::Pinned};
    Event emptied;
  };

  cudaStream_t stream_;
  std::array<Stage, 2> stages_;
  size_t turn_ = 0;
};

}  // namespace lockstep::cuda
