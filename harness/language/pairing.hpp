#pragma once

#include "harness/trace/trace.hpp"
#include "reports/verdict.hpp"

namespace lockstep {

// Consecutive rows of ACTUAL, and where their partners start in EXPECTED.
struct PairedRows {
  RowRange actual;
  size_t expected_begin = 0;

  RowRange expected() const { return {expected_begin, expected_begin + actual.size()}; }
};

// Which rows of two runs are the same row: by sequence, position and occurrence.
struct Pairing {
  Pairing(const Timeline& expected, const Timeline& actual);

  // The comparable rows that both hold of a site, in parts of a size for rows of `cols` values.
  std::vector<PairedRows> parts(const RowSet& expected, const RowSet& actual, size_t cols) const;

  // (expected, actual) rows that were fed the same tokens up to and including their own.
  std::vector<std::pair<size_t, size_t>> comparable;
  RowSet before_difference;  // ACTUAL's rows, paired or not, that follow no differing token
  std::optional<reports::Finding> token_difference;
  size_t only_expected = 0;
  size_t only_actual = 0;
};

// The first row whose position does not follow on from its sequence's last.
std::optional<reports::Finding> find_position_fault(const Timeline& timeline);

}  // namespace lockstep
