#include "harness/run/recorder.hpp"

#include "harness/trace/hdf5.hpp"

namespace lockstep {

Recorder::Recorder(std::map<Site, RowShape> shapes, TraceWriter& writer)
    : shapes_(std::move(shapes)), writer_(writer), worker_([this] { work(); }) {}

Recorder::~Recorder() {
  {
    const std::lock_guard lock(mutex_);
    is_closing_ = true;
  }
  changed_.notify_all();
  worker_.join();
}

void Recorder::take(Site site, std::span<const float> values, size_t rows) {
  enqueue(site, values, rows);
}

void Recorder::take(Site site, std::span<const double> values, size_t rows) {
  enqueue(site, values, rows);
}

void Recorder::finish() { wait_until_at_most(0); }

template <typename Value>
void Recorder::enqueue(Site site, std::span<const Value> values, size_t rows) {
  constexpr size_t most_waiting = size_t{32} << 20;
  // Waking a thread costs more than writing a little, and a copy of a lot costs memory.
  constexpr size_t least_queued = size_t{64} << 10;
  const RowShape shape = shapes_.at(site);
  if (values.size_bytes() < least_queued || values.size_bytes() > 2 * most_waiting) {
    finish();
    return writer_.append(site, shape, values, rows);
  }
  Write write{[this, site, shape, rows, copy = std::vector(values.begin(), values.end())] {
                writer_.append(site, shape, std::span(copy), rows);
              },
              values.size_bytes()};
  const auto lock = wait_until_at_most(most_waiting);
  unwritten_bytes_ += write.bytes;
  queue_.push_back(std::move(write));
  changed_.notify_all();
}

std::unique_lock<std::mutex> Recorder::wait_until_at_most(size_t bytes) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return unwritten_bytes_ <= bytes || failure_; });
  if (failure_) std::rethrow_exception(failure_);
  return lock;
}

void Recorder::work() {
  std::unique_lock lock(mutex_);
  while (!failure_) {
    changed_.wait(lock, [&] { return is_closing_ || !queue_.empty(); });
    if (is_closing_) return;
    const Write write = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    std::exception_ptr failure;
    try {
      hdf5::keep_errors_quiet();
      write.run();
    } catch (...) {
      failure = std::current_exception();
    }
    lock.lock();
    failure_ = failure;
    unwritten_bytes_ -= write.bytes;
    changed_.notify_all();
  }
}

}  // namespace lockstep
