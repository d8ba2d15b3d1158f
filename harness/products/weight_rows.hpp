#pragma once

#include "reference/codecs/coded_weight.hpp"

namespace lockstep {

// Writes a row of a tensor in f32, f16 or bf16. It returns false for any other type.
bool read_as_floats(const Weight& tensor, size_t row, float* out);

// Calls use(row, values) in order, while the values are in the cache. They are floats where the
// weight is stored as such, which is several times quicker than its codec, and otherwise doubles.
template <typename Use>
void for_each_row(const reference::CodedWeight& weight, RowRange rows, const Use& use) {
  if (const std::optional<Weight> tensor = weight.as_tensor()) {
    std::vector<float> values(weight.cols);
    for (; rows.size() > 0 && read_as_floats(*tensor, rows.begin, values.data()); ++rows.begin)
      use(rows.begin, std::span<const float>(values));
  }
  constexpr size_t cached_values = 1 << 14;
  for (RowRange some{0, rows.begin}; some.end < rows.end;) {
    some = {some.end, std::min(some.end + 1 + cached_values / weight.cols, rows.end)};
    const Matrix values = weight.decode(some);
    for (size_t row = some.begin; row < some.end; ++row) use(row, values[row]);
  }
}

}  // namespace lockstep
