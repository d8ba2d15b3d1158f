#include "harness/products/weight_rows.hpp"

#include <cstring>

#include "base/dense_math.hpp"

namespace lockstep {
namespace {

LOCKSTEP_FOR_EACH_CPU void widen_bf16(const std::byte* stored, size_t count, float* out) {
  for (size_t i = 0; i < count; ++i)
    out[i] = std::bit_cast<float>(uint32_t{load_unaligned<uint16_t>(stored + 2 * i)} << 16);
}

LOCKSTEP_FOR_EACH_CPU void widen_f16(const std::byte* stored, size_t count, float* out) {
  for (size_t i = 0; i < count; ++i) {
    const uint32_t bits = load_unaligned<uint16_t>(stored + 2 * i);
    const uint32_t size = bits & 0x7fff;
    // The exponent's bias grows from 15 to 127, and that of NaN or infinity stays all ones.
    const uint32_t normal = (size << 13) + ((size >= 0x7c00 ? 224U : 112U) << 23);
    const float subnormal = static_cast<float>(static_cast<int32_t>(size)) * 0x1p-24F;
    out[i] = std::bit_cast<float>((size < 0x400 ? std::bit_cast<uint32_t>(subnormal) : normal) |
                                  (bits & 0x8000) << 16);
  }
}

}  // namespace

bool read_as_floats(const Weight& tensor, size_t row, float* out) {
  const std::byte* stored = tensor.row(row).data();
  switch (tensor.type) {
    case WeightType::F32: std::memcpy(out, stored, tensor.cols * sizeof(float)); return true;
    case WeightType::F16: widen_f16(stored, tensor.cols, out); return true;
    case WeightType::BF16: widen_bf16(stored, tensor.cols, out); return true;
    default: return false;
  }
}

}  // namespace lockstep
