#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <string>
#include <vector>

namespace lockstep::reference {

// One row of a tensor: `width` values, for each of `heads` if it has any.
struct RowShape {
  size_t heads = 0;
  size_t width = 0;

  size_t cols() const { return heads == 0 ? width : heads * width; }
  bool operator==(const RowShape&) const = default;
};

enum class AxisMark { None, Head, Key, Expert };

struct Axis {
  AxisMark mark = AxisMark::None;
  size_t size = 0;  // the input decides that of keys
};

// A model may fix the type of a tensor, as many do for RoPE's angles. Integers must be exact.
enum class Dtype { OfEngine, F64, F32, F16, Bf16, E4m3, E5m2, Integer };

// A tensor as its user indexes it. Its rows go along one axis, or else all of it is one row.
struct WholeShape {
  std::vector<size_t> sizes;
  std::optional<size_t> row_axis;
  std::vector<std::string> names = {};  // of its axes, such as "patch", if they are known
  size_t head_width = 0;                // if the last axis is attention's heads, side by side
};

// Whatever its rank, a tensor is held as a Matrix with a row for each row of its stream. The axes
// are those of one row.
struct TensorType {
  std::vector<Axis> axes;
  Dtype dtype = Dtype::OfEngine;
  std::optional<WholeShape> whole = {};  // unless its rows are tokens

  static TensorType of(RowShape shape, Dtype dtype = Dtype::OfEngine) {
    if (shape.heads == 0) return {{{AxisMark::None, shape.width}}, dtype};
    return {{{AxisMark::Head, shape.heads}, {AxisMark::None, shape.width}}, dtype};
  }

  bool has(AxisMark mark) const { return std::ranges::count(axes, mark, &Axis::mark) > 0; }

  // Heads or experts are judged one by one if they lead a row. The other axes run together.
  RowShape row(size_t keys = 0) const {
    RowShape shape{0, 1};
    bool leads = true;
    for (const auto [mark, size] : axes) {
      if (leads && (mark == AxisMark::Head || mark == AxisMark::Expert)) {
        shape.heads = size;
      } else {
        shape.width *= mark == AxisMark::Key ? keys : size;
      }
      leads = false;
    }
    return shape;
  }
};

}  // namespace lockstep::reference
