#pragma once

#include <utility>

#include "engine/avx/kernels/super_blocks.hpp"

// Decoding a row of weights, and its product with a vector, for every weight type.
namespace lockstep::avx::LOCKSTEP_ISA {

// A core reads memory half as fast again from several places at once as from one.
inline constexpr size_t row_streams = 4;
using StreamRows = std::array<const std::byte*, row_streams>;
using StreamSums = std::array<float, row_streams>;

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

  LOCKSTEP_SIMD static StreamSums multiply(StreamRows rows, size_t size, const float* x) {
    constexpr size_t chains = 2;
    std::array<std::array<Vec, chains>, row_streams> sums{};
    size_t at = 0;
    for (; size >= values; size -= values, at += bytes, x += values) {
      for (size_t stream = 0; stream < row_streams; ++stream) {
        for (size_t line = 0; line < bytes; line += 64)
          __builtin_prefetch(rows[stream] + at + line + 1024);
        std::array<float, values> decoded;
        decode_group<Type>(rows[stream] + at, decoded.data());
#pragma GCC unroll 16
        for (size_t i = 0; i < values / lanes; ++i) {
          Vec& sum = sums[stream][i % chains];
          sum = fma(load(&decoded[i * lanes]), load(x + i * lanes), sum);
        }
      }
    }
    StreamSums totals;
    for (size_t stream = 0; stream < row_streams; ++stream)
      totals[stream] = sum(sums[stream][0] + sums[stream][1]);
    for (size_t stream = 0; size > 0 && stream < row_streams; ++stream) {
      std::array<float, values> tail{};
      decode(rows[stream] + at, size, tail.data());
      totals[stream] += dot(tail.data(), x, size);
    }
    return totals;
  }
};

struct RowFunctions {
  void (*decode)(const std::byte* row, size_t size, float* out);
  StreamSums (*multiply)(StreamRows rows, size_t size, const float* x);
};

template <size_t... Index>
constexpr std::array<RowFunctions, sizeof...(Index)> list_row_functions(
    std::index_sequence<Index...> /*unused*/) {
  return {RowFunctions{RowKernels<backend_types[Index].type>::decode,
                       RowKernels<backend_types[Index].type>::multiply}...};
}

inline const RowFunctions& row_functions(WeightType type) {
  static constexpr auto table =
      list_row_functions(std::make_index_sequence<backend_types.size()>());
  return table[static_cast<size_t>(type)];
}

inline void decode(const Weight& weight, size_t row, float* out) {
  row_functions(weight.type).decode(weight.row(row).data(), weight.cols, out);
}

}  // namespace lockstep::avx::LOCKSTEP_ISA
