#pragma once

#include "harness/trace/trace.hpp"

namespace lockstep {

// Tensors that a caller already holds. It fills in the timelines too.
class MemoryTrace final : public Trace {
 public:
  void set(Site site, Matrix rows, RowShape shape, const std::string& stream = {}) {
    sites[site] = {shape, RowSet(rows.rows), stream};
    values[site] = std::move(rows);
  }

  Matrix read(Site site, RowRange rows) const override { return values.at(site).slice(rows); }

  std::map<Site, Matrix> values;
};

}  // namespace lockstep
