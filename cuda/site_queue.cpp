#include "cuda/site_queue.hpp"

#include <algorithm>

#include "engine/backend.hpp"

namespace lockstep::cuda {

void SiteQueue::push(Site site, engine::Rows rows, engine::Observer& observer) {
  constexpr size_t least_capacity = size_t{1} << 21;
  constexpr size_t most_entries = 64;
  // With room for two, one site can cross while the observer has the other.
  if (2 * rows.size() > capacity_) {
    drain(observer);
    capacity_ = std::max({2 * rows.size(), capacity_ + capacity_ / 2, least_capacity});
  }
  const size_t begin = next_ + rows.size() <= capacity_ ? next_ : 0;
  const size_t end = begin + rows.size();
  const auto is_in_the_way = [&](const Entry& entry) {
    return entry.begin < end && begin < entry.end;
  };
  while (entries_.size() == most_entries || std::ranges::any_of(entries_, is_in_the_way))
    deliver_oldest(observer);

  const size_t bytes = rows.size() * sizeof(float);
  float* snapshot = on_device_.reserve<float>(capacity_) + begin;
  copy(snapshot, rows.data, bytes, compute_);
  check(cudaStreamWaitEvent(transfer_.get(), mark(compute_).get()), "ordering streams");
  copy(pinned_.reserve<float>(capacity_) + begin, snapshot, bytes, transfer_.get());
  entries_.push_back({site, rows.count, begin, end, mark(transfer_.get())});
  next_ = rounded_up(end, engine::memory_alignment / sizeof(float));
}

void SiteQueue::drain(engine::Observer& observer) {
  while (!entries_.empty()) deliver_oldest(observer);
}

void SiteQueue::deliver_oldest(engine::Observer& observer) {
  const Entry entry = std::move(entries_.front());
  entries_.pop_front();
  wait_for(entry.arrived.get());
  const float* ring = pinned_.reserve<float>(capacity_);
  observer.observe(entry.site, {ring + entry.begin, ring + entry.end}, entry.rows);
}

}  // namespace lockstep::cuda
