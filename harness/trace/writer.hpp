#pragma once

#include "harness/trace/trace.hpp"

namespace lockstep {

struct TraceFormat {
  bool float64 = false;
  bool compressed = false;
};

// Streams a run to an HDF5 trace. Nothing appears at the target until `finish` succeeds.
class TraceWriter {
 public:
  TraceWriter(const std::filesystem::path& target, size_t rows, TraceFormat format);
  ~TraceWriter();

  // For a site that will hold only some rows, before its first.
  void limit_rows(Site site, const RowSet& rows);

  // Appends rows to a site. A head with fewer values than `shape` is padded with zeros, as the
  // scores of an early step are.
  void append(Site site, RowShape shape, std::span<const float> values, size_t rows);
  void append(Site site, RowShape shape, std::span<const double> values, size_t rows);

  void add_drift_limits(Site site, const Matrix& limits);

  void finish(const TraceInfo& info, const Timeline& timeline,
              std::span<const Sample> samples = {});

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// Any trace as an HDF5 file, with the attributes of `info`. `kept` may leave out rows of a site.
void save_trace(const Trace& trace, const TraceInfo& info, const std::filesystem::path& target,
                TraceFormat format = {}, const std::function<RowSet(Site)>& kept = {});

}  // namespace lockstep
