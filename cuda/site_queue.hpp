#pragma once

#include <deque>

#include "cuda/runtime/device.hpp"
#include "engine/observer.hpp"
#include "engine/ops.hpp"

namespace lockstep::cuda {

// Brings sites to an observer while the pass goes on. The next op may overwrite a site, so it is
// first copied within the device, and crosses the bus from there on a stream of its own.
class SiteQueue {
 public:
  explicit SiteQueue(cudaStream_t compute) : compute_(compute) {}

  // To make room, it may hand the observer earlier sites.
  void push(Site site, engine::Rows rows, engine::Observer& observer);
  void drain(engine::Observer& observer);

 private:
  struct Entry {
    Site site;
    size_t rows;
    size_t begin;  // in both rings
    size_t end;
    Event arrived;
  };

  void deliver_oldest(engine::Observer& observer);

  cudaStream_t compute_;
  Stream transfer_ = make_stream();
  Buffer on_device_;
  Buffer pinned_{Buffer::Pinned};
  size_t capacity_ = 0;  // in floats
  size_t next_ = 0;
  std::deque<Entry> entries_;
};

}  // namespace lockstep::cuda
