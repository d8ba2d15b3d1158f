#pragma once

#include <array>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>
#include <type_traits>

#include "base/host_device.hpp"

namespace lockstep {

enum class WeightType {
  F32,
  F16,
  BF16,
  Q8_0,
  Q4_0,
  Q4_1,
  Q5_0,
  Q5_1,
  Q2_K,
  Q3_K,
  Q4_K,
  Q5_K,
  Q6_K,
  IQ4_NL,
  IQ4_XS,
  IQ3_S,
  IQ3_XXS,
  IQ2_S,
  IQ2_XS,
  IQ2_XXS,
  IQ1_M,
  IQ1_S,
  TQ2_0,
  TQ1_0,
  MXFP4,
  NVFP4,
  Q2_0,
  Q1_0,
  FP8,
  FP8_E5M2
};

inline constexpr uint32_t not_in_gguf = UINT32_MAX;

struct WeightTypeInfo {
  WeightType type;
  std::string_view name;
  uint32_t gguf_id;
  size_t block_values;
  size_t block_bytes;
  int bits;  // of one value: a float's significand, or even levels about as fine as a block's
  std::string_view safetensors_name = {};  // empty where safetensors has no such type
};

inline constexpr auto all_types = std::to_array<WeightTypeInfo>({
    {WeightType::F32, "f32", 0, 1, 4, 24, "F32"},
    {WeightType::F16, "f16", 1, 1, 2, 11, "F16"},
    {WeightType::BF16, "bf16", 30, 1, 2, 8, "BF16"},
    {WeightType::Q8_0, "q8_0", 8, 32, 34, 8},
    {WeightType::Q4_0, "q4_0", 2, 32, 18, 4},
    {WeightType::Q4_1, "q4_1", 3, 32, 20, 4},
    {WeightType::Q5_0, "q5_0", 6, 32, 22, 5},
    {WeightType::Q5_1, "q5_1", 7, 32, 24, 5},
    {WeightType::Q2_K, "q2_k", 10, 256, 84, 2},
    {WeightType::Q3_K, "q3_k", 11, 256, 110, 3},
    {WeightType::Q4_K, "q4_k", 12, 256, 144, 4},
    {WeightType::Q5_K, "q5_k", 13, 256, 176, 5},
    {WeightType::Q6_K, "q6_k", 14, 256, 210, 6},
    {WeightType::IQ4_NL, "iq4_nl", 20, 32, 18, 4},
    {WeightType::IQ4_XS, "iq4_xs", 23, 256, 136, 4},
    {WeightType::IQ3_S, "iq3_s", 21, 256, 110, 3},
    {WeightType::IQ3_XXS, "iq3_xxs", 18, 256, 98, 3},
    {WeightType::IQ2_S, "iq2_s", 22, 256, 82, 2},
    {WeightType::IQ2_XS, "iq2_xs", 17, 256, 74, 2},
    {WeightType::IQ2_XXS, "iq2_xxs", 16, 256, 66, 2},
    {WeightType::IQ1_M, "iq1_m", 29, 256, 56, 1},
    {WeightType::IQ1_S, "iq1_s", 19, 256, 50, 1},
    {WeightType::TQ2_0, "tq2_0", 35, 256, 66, 1},
    {WeightType::TQ1_0, "tq1_0", 34, 256, 54, 1},
    {WeightType::MXFP4, "mxfp4", 39, 32, 17, 3},
    {WeightType::NVFP4, "nvfp4", 40, 64, 36, 3},
    {WeightType::Q2_0, "q2_0", 42, 64, 18, 2},
    {WeightType::Q1_0, "q1_0", 41, 128, 18, 1},
    {WeightType::FP8, "fp8", 43, 1, 1, 4},
    {WeightType::FP8_E5M2, "fp8_e5m2", not_in_gguf, 1, 1, 3},
});

constexpr bool is_fp8(WeightType type) { return type >= WeightType::FP8; }

// The AVX and CUDA backends have kernels for these. Only the reference reads the others.
constexpr bool has_kernels(WeightType type) { return type <= WeightType::IQ4_NL; }
inline constexpr auto backend_types =
    std::span(all_types).first<static_cast<size_t>(WeightType::IQ4_NL) + 1>();
// Those that one tensor of a file may have. The last type is for caches alone.
inline constexpr auto weight_types =
    std::span(all_types).first<static_cast<size_t>(WeightType::FP8) + 1>();

constexpr const WeightTypeInfo& info(WeightType type) {
  return all_types[static_cast<size_t>(type)];
}

constexpr size_t bytes_for(WeightType type, size_t values) {
  return values / info(type).block_values * info(type).block_bytes;
}

constexpr size_t parts_of(size_t total, size_t part) { return (total + part - 1) / part; }
constexpr size_t rounded_up(size_t total, size_t part) { return parts_of(total, part) * part; }

// Calls use(constant), where `constant` converts to `type` at compile time. It must have kernels.
template <size_t Index = 0, typename Use>
auto with_type(WeightType type, const Use& use) {
  constexpr WeightType candidate = backend_types[Index].type;
  if constexpr (Index + 1 < backend_types.size()) {
    if (type != candidate) return with_type<Index + 1>(type, use);
  }
  return use(std::integral_constant<WeightType, candidate>());
}

// A row-major [out, in] matrix as its file stores it. A vector is one row.
struct Weight {
  WeightType type = WeightType::F32;
  size_t rows = 0;
  size_t cols = 0;
  const std::byte* data = nullptr;  // at any alignment

  auto operator<=>(const Weight&) const = default;

  bool empty() const { return data == nullptr; }
  size_t row_bytes() const { return bytes_for(type, cols); }
  std::span<const std::byte> bytes() const { return {data, rows * row_bytes()}; }
  std::span<const std::byte> row(size_t index) const {
    return {data + index * row_bytes(), row_bytes()};
  }
};

template <typename Value>
LOCKSTEP_HOST_DEVICE Value load_unaligned(const std::byte* source) {
  Value value{};
  std::memcpy(&value, source, sizeof value);
  return value;
}

}  // namespace lockstep
