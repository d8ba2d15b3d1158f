#pragma once

#include <cuda_fp16.h>

#include <cmath>

#include "engine/block_levels.hpp"

// Decodes eight neighbouring weights, which is one thread's share. This compiles for the host too,
// so that it is tested without a GPU.
namespace lockstep::cuda {

inline constexpr unsigned octet = 8;

struct Octet {
  float values[octet];
};

// On the device, rows of a type without blocks are padded to whole octets, which aligns them.
constexpr size_t device_pitch(WeightType type, size_t cols) {
  return bytes_for(type, rounded_up(cols, octet));
}

namespace blocks {

using namespace engine::levels;
using engine::block_bytes;
using engine::block_values;

LOCKSTEP_HOST_DEVICE float from_f16(uint32_t bits) {
  return __half2float(__ushort_as_half(static_cast<uint16_t>(bits)));
}
LOCKSTEP_HOST_DEVICE float from_bits(uint32_t bits) {
  return load_unaligned<float>(reinterpret_cast<Bytes>(&bits));
}
LOCKSTEP_HOST_DEVICE float f16_at(Bytes at) { return from_f16(u16_at(at)); }

template <WeightType Type>
LOCKSTEP_HOST_DEVICE Octet quantized(Bytes block, unsigned i) {
  constexpr engine::LevelLayout layout = engine::layout_of<Type>;
  const engine::LevelsInRun run = engine::read_levels<Type>(block, i);
  const float scale = f16_at(block + layout.scale_at) * run.scale;
  const float offset = layout.minimum_sign == 0 ? 0
                                                : f16_at(block + layout.minimum_at) *
                                                      (layout.minimum_sign * run.minimum);
  Octet out;
  for (unsigned j = 0; j < octet; ++j) {
    // A level in the low bits of 2^23 is a float already, and converting is slow on a GPU.
    const float level = from_bits(0x4B000000 | run.levels[j]) - (0x1p23F + layout.zero);
    out.values[j] = fmaf(level, scale, offset);
  }
  return out;
}

// A pass reads each weight once, so it should not push anything else out of the caches.
LOCKSTEP_HOST_DEVICE uint4 stream_16_bytes(Bytes at) {
#ifdef __CUDA_ARCH__
  return __ldcs(reinterpret_cast<const uint4*>(at));
#else
  return load_unaligned<uint4>(at);
#endif
}

LOCKSTEP_HOST_DEVICE Octet floats(Bytes at) {
  const uint4 a = stream_16_bytes(at);
  const uint4 b = stream_16_bytes(at + 16);
  return {{from_bits(a.x), from_bits(a.y), from_bits(a.z), from_bits(a.w), from_bits(b.x),
           from_bits(b.y), from_bits(b.z), from_bits(b.w)}};
}

LOCKSTEP_HOST_DEVICE Octet halves(Bytes at, bool is_bf16) {
  const uint4 loaded = stream_16_bytes(at);
  const uint32_t pairs[] = {loaded.x, loaded.y, loaded.z, loaded.w};
  Octet out;
  for (unsigned i = 0; i < octet / 2; ++i) {
    out.values[2 * i] = is_bf16 ? from_bits(pairs[i] << 16) : from_f16(pairs[i]);
    out.values[2 * i + 1] = is_bf16 ? from_bits(pairs[i] & 0xFFFF0000) : from_f16(pairs[i] >> 16);
  }
  return out;
}

}  // namespace blocks

// `column` is a multiple of eight.
template <WeightType Type>
LOCKSTEP_HOST_DEVICE Octet decode_octet(const std::byte* row, unsigned column) {
  using namespace blocks;
  const Bytes block = row + column / block_values<Type> * block_bytes<Type>;
  if (Type == WeightType::F32) return floats(block);
  if (block_values<Type> == 1) return halves(block, Type == WeightType::BF16);
  return quantized<Type>(block, column % block_values<Type>);
}

// One value of a row of the KV cache, whose rows are not padded.
LOCKSTEP_HOST_DEVICE float cached_value(WeightType type, const std::byte* row, unsigned column) {
  using namespace blocks;
  if (type == WeightType::F32) return reinterpret_cast<const float*>(row)[column];
  if (type == WeightType::F16) return f16_at(row + 2 * column);
  if (type == WeightType::BF16) return from_bits(u16_at(row + 2 * column) << 16);
  const unsigned i = column % 32;
  if (type == WeightType::Q8_0) {
    const Bytes block = row + column / 32 * block_bytes<WeightType::Q8_0>;
    return f16_at(block) * static_cast<int8_t>(block[2 + i]);
  }
  const Bytes block = row + column / 32 * block_bytes<WeightType::Q4_0>;
  return f16_at(block) * ((u8_at(block + 2 + i % 16) >> (i / 16 * 4) & 15) - 8);
}

}  // namespace lockstep::cuda
