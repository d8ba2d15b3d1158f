#include "engine/avx/cache_rows.hpp"

#include "engine/cache_blocks.hpp"
#include "model/precision.hpp"

namespace lockstep::avx {

void encode_cache_row(WeightType type, std::span<const float> values, std::byte* out) {
  if (type == WeightType::F32) {
    std::memcpy(out, values.data(), values.size_bytes());
  } else if (info(type).block_values == 1) {
    const auto bits_of = type == WeightType::F16 ? to_f16_bits : to_bf16_bits;
    for (size_t i = 0; i < values.size(); ++i) {
      const uint16_t bits = bits_of(values[i]);
      std::memcpy(out + 2 * i, &bits, sizeof bits);
    }
  } else {
    for (size_t i = 0; i < values.size(); i += engine::cache_block)
      engine::encode_cache_block(type, &values[i], to_f16_bits, out + bytes_for(type, i));
  }
}

}  // namespace lockstep::avx
