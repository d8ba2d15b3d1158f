#pragma once

#include "harness/trace/trace.hpp"

namespace lockstep {

struct RowSample {
  size_t count = 0;  // drawn at random, beside those where kernels most often go wrong
  uint64_t seed = 0;

  // With each sequence's first and last row of every step, and the positions at a power of two and
  // just before it.
  RowSet rows_of(const Timeline& timeline) const;
};

// The same trace with some rows repeated at its end. There they lie together, so that one matrix
// product serves them all.
std::unique_ptr<Trace> with_rows_repeated(const Trace& trace, const RowSet& rows);

}  // namespace lockstep
