#pragma once

#include "reference/tensor/timeline.hpp"
#include "reports/verdict.hpp"

namespace lockstep {

// The values of a site that are in certain rows and in certain columns. An empty list allows all.
struct Cells {
  std::vector<bool> rows = {};
  std::vector<bool> columns = {};

  bool has_row(size_t row) const { return rows.empty() || rows[row]; }
  bool has_column(size_t column) const { return columns.empty() || columns[column]; }
  Cells operator&(const Cells& other) const;
};

// A part of a site that holds all of its wrong values: some heads, say, or the decode steps.
struct Restriction {
  std::string words;
  Cells cells;
  bool is_a_phase = false;
};

// A fault may touch only what is within every one of these.
using Scope = std::vector<Restriction>;

// Those that say least about a fault come first.
Scope scope_of(const reports::Finding& finding, const Timeline& timeline);
Cells cells_of(const Scope& scope);

}  // namespace lockstep
