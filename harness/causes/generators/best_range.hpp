#pragma once

#include <cmath>

#include "reference/tensor/matrix.hpp"

namespace lockstep::generators {

struct RangeFit {
  double misfit = INFINITY;
  RowRange range;
};

// The range within [0, count) that has the least misfit_of(range). Each end is moved in turn while
// the other is held. `points` is how many places are tried for an end before it is refined.
template <typename Misfit>
RangeFit best_range(size_t count, size_t points, const Misfit& misfit_of) {
  const size_t stride = (count + points - 1) / points;
  const auto consider = [&](RangeFit& fit, size_t begin, size_t end) {
    if (begin >= end || end > count || RowRange{begin, end} == fit.range) return;
    if (const double misfit = misfit_of(RowRange{begin, end}); misfit < fit.misfit)
      fit = {misfit, {begin, end}};
  };
  // A narrow range and a wide one are found from different starts.
  RangeFit narrow;
  RangeFit wide;
  for (size_t at = 0; at < count; at += stride) {
    consider(narrow, at, std::min(at + stride, count));
    consider(wide, at, count);
    consider(wide, 0, at);
  }
  for (RangeFit* fit : {&narrow, &wide}) {
    for (double before = INFINITY; fit->misfit < before;) {
      before = fit->misfit;
      for (size_t at = 0; at < count; at += stride)
        consider(*fit, fit->range.begin, std::min(at + stride, count));
      for (size_t at = 0; at < count; at += stride) consider(*fit, at, fit->range.end);
      for (size_t step = stride; step > 1;) {
        step = (step + 1) / 2;
        for (const size_t move : {step, -step}) {
          consider(*fit, fit->range.begin + move, fit->range.end);
          consider(*fit, fit->range.begin, fit->range.end + move);
        }
      }
    }
  }
  return narrow.misfit < wide.misfit ? narrow : wide;
}

}  // namespace lockstep::generators
