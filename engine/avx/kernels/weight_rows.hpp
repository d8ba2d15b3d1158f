#pragma once

#include <utility>

#include "engine/avx/kernels/super_blocks.hpp"

// Decoding a row of weights, and its product with a vector, for every weight type.
namespace lockstep::avx::LOCKSTEP_ISA {

template <WeightType Type>
struct RowKernels {
  static constexpr size_t values = group_values<Type>;
  static constexpr size_t bytes = bytes_for(Type, values);

  LOCKSTEP_SIMD static void decode(const std::byte* row, size_t size, float* out) {
    for (; size >= values; size -= values, row += bytes, out += values)
      decode_group<Type>(row, out);
    if (size == 0) return;
    // The last group is short, and the file may end with it.
    std::array<std::byte, bytes> padded{};
    std::array<float, values> decoded{};
    std::memcpy(padded.data(), row, bytes_for(Type, size));
    decode_group<Type>(padded.data(), decoded.data());
    std::memcpy(out, decoded.data(), size * sizeof(float));
  }

  LOCKSTEP_SIMD static float multiply(const std::byte* row, size_t size, const float* x) {
    constexpr size_t chains = 32 / lanes;
    std::array<Vec, chains> sums{};
    for (; size >= values; size -= values, row += bytes, x += values) {
      prefetch_ahead(row, bytes);
      std::array<float, values> decoded;
      decode_group<Type>(row, decoded.data());
#pragma GCC unroll 16
      for (size_t i = 0; i < values / lanes; ++i) {
        sums[i % chains] = fma(load(&decoded[i * lanes]), load(x + i * lanes), sums[i % chains]);
      }
    }
    for (size_t i = 1; i < chains; ++i) sums[0] += sums[i];
    if (size == 0) return sum(sums[0]);
    std::array<float, values> tail{};
    decode(row, size, tail.data());
    return sum(sums[0]) + dot(tail.data(), x, size);
  }
};

struct RowFunctions {
  void (*decode)(const std::byte* row, size_t size, float* out);
  float (*multiply)(const std::byte* row, size_t size, const float* x);
};

template <size_t... Index>
constexpr std::array<RowFunctions, sizeof...(Index)> list_row_functions(
    std::index_sequence<Index...> /*unused*/) {
  return {RowFunctions{RowKernels<weight_types[Index].type>::decode,
                       RowKernels<weight_types[Index].type>::multiply}...};
}

inline const RowFunctions& row_functions(WeightType type) {
  static constexpr auto table = list_row_functions(std::make_index_sequence<weight_types.size()>());
  return table[static_cast<size_t>(type)];
}

inline void decode(const Weight& weight, size_t row, float* out) {
  row_functions(weight.type).decode(weight.row(row).data(), weight.cols, out);
}

}  // namespace lockstep::avx::LOCKSTEP_ISA
