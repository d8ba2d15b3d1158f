#pragma once

#include "harness/numerics/ensemble.hpp"
#include "harness/numerics/grid.hpp"
#include "reference/ops/products.hpp"

namespace lockstep {

// An engine's blocks follow its own Q/K order, which replay may not share.
struct HeadLayout {
  size_t head_dim = 0;
  QkOrder engine = QkOrder::Halves;
  QkOrder replayed = QkOrder::Halves;
};

struct RowRounding {
  Grid grid = Grid::Exact;
  HeadLayout heads = {};
  size_t rotation = 0;  // unless it is 0, stretches of this size are rounded in a Hadamard basis
  double scale = 1;     // the values are rounded with this factor in them
  bool rounds_factors = false;  // and so are they and the scale, before they are multiplied
  bool has_ties = false;
  // In place of the grid. It takes the rows of each of the timeline's steps together.
  const reference::Scheme* scheme = nullptr;
  const Timeline* timeline = nullptr;
};

// An op's input, as the engine's kernel or cache holds it. In a span the engine's input is not
// known exactly, and so neither is its rounding. The noisy runs therefore stay unrounded, which
// makes the rounding count as noise.
class RoundedRows {
 public:
  RoundedRows(Ensemble source, const RowRounding& rounding, const reference::Compute& compute = {});

  // Rounds the rows that a mixed cache has quantised by `step` once more. Steps must not go back.
  void age(const Timeline& timeline, int32_t step, Grid cold);

  void vary_errors(const Matrix& unrounded, uint64_t seed, const reference::Compute& compute) {
    if (values_.noisy.size() > 1) vary_rounding_errors(values_, unrounded, seed, compute);
  }

  const Ensemble& values() const { return values_; }
  const Matrix* ties() const { return rounding_.has_ties ? &ties_ : nullptr; }

 private:
  void round(size_t row, Grid grid);
  void round_by_scheme(RowRange rows);

  Ensemble values_;
  RowRounding rounding_;
  Matrix ties_;
  std::vector<bool> is_cold_;
  std::vector<size_t> order_;  // for each of the engine's columns, replay's
};

}  // namespace lockstep
