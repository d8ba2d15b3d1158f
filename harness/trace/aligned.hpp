#pragma once

#include "harness/trace/trace.hpp"

namespace lockstep {

// A trace's values as another party lays them out: in its Q/K order, and without padding.
class AlignedTrace {
 public:
  AlignedTrace(const Trace& trace, QkOrder stored, QkOrder wanted)
      : trace_(trace), stored_(stored), wanted_(wanted) {}

  const Trace& operator*() const { return trace_; }
  const Trace* operator->() const { return &trace_; }

  QkOrder stored_order() const { return stored_; }
  QkOrder wanted_order() const { return wanted_; }

  // Throws unless the site can be read in `shape`. Heads may be flattened, and logits, scores and
  // probabilities may have more columns.
  void require_shape(Site site, RowShape shape) const;
  Matrix read(Site site, RowShape shape, RowRange rows) const;

 private:
  const Trace& trace_;
  QkOrder stored_;
  QkOrder wanted_;
};

}  // namespace lockstep
