#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "harness/run/runner.hpp"
#include "harness/trace/writer.hpp"

namespace lockstep {

// Writes a run's sites on a thread of its own, so that the backend need not wait for the disk.
// Nothing else may use HDF5 until `finish` has returned or the recorder is gone.
class Recorder final : public Sink {
 public:
  Recorder(std::map<Site, RowShape> shapes, TraceWriter& writer);
  ~Recorder() override;

  bool wants(Site site) const override { return shapes_.contains(site); }
  void take(Site site, std::span<const float> values, size_t rows) override;
  void take(Site site, std::span<const double> values, size_t rows) override;

  // Waits until all is written. This and `take` throw if a write has failed.
  void finish();

 private:
  struct Write {
    std::function<void()> run;
    size_t bytes;
  };

  template <typename Value>
  void enqueue(Site site, std::span<const Value> values, size_t rows);
  std::unique_lock<std::mutex> wait_until_at_most(size_t bytes);
  void work();

  std::map<Site, RowShape> shapes_;
  TraceWriter& writer_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Write> queue_;
  size_t unwritten_bytes_ = 0;
  std::exception_ptr failure_;
  bool is_closing_ = false;
  std::thread worker_;  // last, so that all else is ready when it starts
};

}  // namespace lockstep
