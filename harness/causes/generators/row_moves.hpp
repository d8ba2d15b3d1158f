#pragma once

#include "harness/causes/suspect.hpp"

namespace lockstep::generators {

// A way to take the wrong row.
struct RowMove {
  std::string_view words;
  // None stands for zeros.
  std::optional<size_t> (*source_of)(const Timeline& timeline, size_t row);

  // Puts read(source) in place of each row that has another source.
  void apply(const Timeline& timeline, const std::function<Matrix(RowRange)>& read,
             Matrix& values) const;
};

// Those that move some of the suspect's rows.
std::vector<RowMove> row_moves(const Suspect& suspect);

// The sequences of a row's step, in the order of their rows.
std::vector<int32_t> sequences_in_step(const Timeline& timeline, size_t row);
// The latest row of a sequence up to the end of `row`'s step.
std::optional<size_t> latest_row_of(int32_t sequence, const Timeline& timeline, size_t row);

}  // namespace lockstep::generators
