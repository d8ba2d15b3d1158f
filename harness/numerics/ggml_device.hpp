#pragma once

#include <string_view>

namespace lockstep {

// Which of llama.cpp's GPU kernels a run can have used. By default, any of them.
struct GgmlDevice {
  // Each has one bit, so that a set of them is a number.
  enum Backend : unsigned {
    Cpu = 1,
    Vulkan = 2,
    Cuda = 4,
    Rocm = 8,  // CUDA's kernels, on a card that may send quantised weights to f16 BLAS
    Metal = 16,
    AnyGpu = Vulkan | Cuda | Rocm | Metal,
  };

  unsigned backends = AnyGpu;
  bool has_fp4 = true;
  bool may_be_before_1_0 = true;  // of ggml's version
  bool may_be_from_1_0 = true;
};

// From a trace's `device`, such as "CUDA0 (NVIDIA H100)", and its `engine`, such as "llama.cpp,
// with ggml 0.12.0". What they do not say stays open.
GgmlDevice ggml_device_of(std::string_view device, std::string_view engine);

}  // namespace lockstep
