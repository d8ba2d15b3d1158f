#pragma once

#include <span>
#include <string_view>

namespace lockstep::reference {

// Values along the last axis of a view.
struct Lane {
  double* data = nullptr;
  size_t stride = 0;
  size_t size = 0;

  double& operator[](size_t index) const { return data[index * stride]; }
};

// The result's lane comes first.
using Lanes = std::span<const Lane>;

// How a result depends on its inputs, which says how their errors reach it.
enum class Dependence {
  Smooth,      // value by value
  Cancelling,  // the same, but libraries compute it as 1 + f(x), which loses digits
  Jumping,     // value by value, and a small change either does nothing or makes a step
  Copied,
  Selected,  // by a condition
  None,      // it is an integer or an equality, which no rounding is allowed to change
  Sum,
  RunningSum,
  Product,
  Extreme,
  Dot,
  Softmax,
  Ranks,
  Taken,
  Put,
  PutAdd,
};

// The smallest unit of a program.
struct Primitive {
  std::string_view name;
  // The length of each lane, the result's first: 1, or a letter that stands for the same length
  // wherever it is. A last input in brackets may be left out.
  std::string_view lengths;
  Dependence dependence;
  double (*of_values)(double, double, double) = nullptr;  // if it works value by value
  void (*of_lanes)(Lanes) = nullptr;

  void apply(Lanes lanes) const;
  bool accepts(std::span<const size_t> lane_lengths) const;
};

std::span<const Primitive> primitives();

// The place in a lane of `size` that an index names, counting back from the end if it is negative.
// `size` if there is none.
size_t place_of(double index, size_t size);

// The indices of the `out.size` largest values, largest first. NaN counts as the largest.
void write_top_indices(Lane values, Lane out);

}  // namespace lockstep::reference
