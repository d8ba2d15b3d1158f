#include "reference/codecs/dequantize.hpp"

#include <array>

#include "reference/codecs/block_values.hpp"
#include "reference/codecs/table_values.hpp"

namespace lockstep::reference {
namespace {

// With constant sizes and a block of its own, the compiler can work out each scale just once.
template <WeightType Type>
[[gnu::flatten]] Matrix decode(const Weight& weight, RowRange rows) {
  constexpr size_t values = info(Type).block_values;
  Matrix out(rows, weight.cols);
  const std::byte* first = weight.row(rows.begin).data();
  double* next = out.values.data();
  for (size_t index = 0, count = out.values.size() / values; index < count; ++index) {
    const auto block = load_unaligned<std::array<std::byte, info(Type).block_bytes>>(
        first + index * info(Type).block_bytes);
#ifndef LOCKSTEP_SANITIZE  // with which this takes minutes to compile
#pragma GCC unroll 256
#endif
    for (size_t i = 0; i < values; ++i)
      next[index * values + i] = blocks::value_at(Type, block.data(), i);
  }
  return out;
}

}  // namespace

double f16_value(uint16_t bits) {
  return blocks::half_at(std::as_bytes(std::span(&bits, 1)).data());
}

Matrix dequantize(const Weight& weight, RowRange rows) {
  if (!has_kernels(weight.type)) return blocks::decode_by_table(weight, rows);
  return with_type(weight.type, [&](auto type) { return decode<type>(weight, rows); });
}

std::vector<double> dequantize_row(const Weight& weight, size_t row) {
  return dequantize(weight, {row, row + 1}).values;
}

}  // namespace lockstep::reference
