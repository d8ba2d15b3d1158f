#include "harness/numerics/ggml_device.hpp"

#include <algorithm>
#include <array>

namespace lockstep {
namespace {

constexpr auto backend_by_prefix = std::to_array<std::pair<std::string_view, GgmlDevice::Backend>>({
    {"Vulkan", GgmlDevice::Vulkan},
    {"CUDA", GgmlDevice::Cuda},
    {"ROCm", GgmlDevice::Rocm},
    {"MUSA", GgmlDevice::Rocm},
    {"MTL", GgmlDevice::Metal},
    {"Metal", GgmlDevice::Metal},
});

bool has_any(std::string_view text, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(parts, [&](auto part) { return text.find(part) != text.npos; });
}

}  // namespace

GgmlDevice ggml_device_of(std::string_view device, std::string_view engine) {
  GgmlDevice own;
  for (const auto& [prefix, backend] : backend_by_prefix) {
    if (device.starts_with(prefix)) own.backends = backend;
  }
  // These have fast f16 but no 8-bit dot product.
  if (own.backends == GgmlDevice::Cuda && has_any(device, {"P100"}))
    own.backends = GgmlDevice::Rocm;
  if (has_any(device, {"("})) {
    own.has_fp4 = has_any(
        device, {"Blackwell", "GB10", "RTX 505", "RTX 506", "RTX 507", "RTX 508", "RTX 509"});
  }
  if (has_any(engine, {"with ggml "})) {
    own.may_be_before_1_0 = has_any(engine, {"with ggml 0."});
    own.may_be_from_1_0 = !own.may_be_before_1_0;
  }
  return own;
}

}  // namespace lockstep
