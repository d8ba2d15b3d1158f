#pragma once

#include <cuda_runtime_api.h>

#include <deque>
#include <functional>
#include <memory>
#include <mutex>

// Work is done as late as CUDA allows: only when the host waits for it. A missing wait therefore
// reads stale values, and so does a copy whose source was changed too soon.
namespace cuda_on_cpu {

class Queue {
 public:
  void add(std::function<void()> work) { waiting_.push_back(std::move(work)); }
  // How many pieces of work it has ever been given.
  size_t given() const { return done_ + waiting_.size(); }

  void run_until(size_t count) {
    for (; done_ < count; ++done_) {
      waiting_.front()();
      waiting_.pop_front();
    }
  }

 private:
  std::deque<std::function<void()>> waiting_;
  size_t done_ = 0;
};

// A point in a stream's work.
struct Mark {
  std::shared_ptr<Queue> queue;
  size_t given = 0;

  void reach() const {
    if (queue) queue->run_until(given);
  }
};

// Every call of the runtime and of cuBLAS holds this.
std::unique_lock<std::mutex> lock_device();
// Null unless the stream exists.
Queue* queue_of(cudaStream_t stream);

}  // namespace cuda_on_cpu
