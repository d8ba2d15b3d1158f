#pragma once

#include <vector>

#include "engine/backend.hpp"

namespace lockstep::engine {

// One allocation, cut into aligned matrices.
class Arena {
 public:
  // Gives `rows` its shape now and its memory in `commit`.
  void plan(Rows& rows, size_t count, size_t width) {
    rows = {nullptr, count, width};
    planned_.push_back(&rows);
  }

  void commit(Backend& backend) {
    size_t total = 0;
    for (const Rows* rows : planned_) total += padded(rows->size());
    memory_ = backend.allocate(total);
    float* next = memory_.get();
    for (Rows* rows : planned_) {
      rows->data = next;
      next += padded(rows->size());
    }
    planned_.clear();
  }

 private:
  static size_t padded(size_t floats) {
    return rounded_up(floats, memory_alignment / sizeof(float));
  }

  std::vector<Rows*> planned_;
  Memory memory_{nullptr, nullptr};
};

}  // namespace lockstep::engine
