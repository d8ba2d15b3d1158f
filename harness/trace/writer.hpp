#pragma once

#include "harness/trace/trace.hpp"

namespace lockstep {

// Streams a run to an HDF5 trace. Nothing appears at the target until `finish` succeeds.
class TraceWriter {
 public:
  TraceWriter(const std::filesystem::path& target, size_t rows, bool float64);
  ~TraceWriter();

  // Appends rows to a site. A head with fewer values than `shape` is padded with zeros, as the
  // scores of an early step are.
  void append(Site site, RowShape shape, std::span<const float> values, size_t rows);
  void append(Site site, RowShape shape, std::span<const double> values, size_t rows);

  void finish(const TraceInfo& info, const Timeline& timeline);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace lockstep
