#pragma once

#include <algorithm>
#include <array>
#include <span>

#include "cuda/runtime/device.hpp"

namespace lockstep::cuda {

// Device copies of the small tables that ops point to, such as positions. Most are the same in
// every layer, so a table is found by its contents and copied once.
class TableCache {
 public:
  explicit TableCache(cudaStream_t stream) : stream_(stream) {}

  // Valid for kernels that are launched before 15 other tables have been asked for.
  template <typename Value>
  const Value* on_device(std::span<const Value> values) {
    const std::span<const std::byte> bytes = std::as_bytes(values);
    auto* slot = std::ranges::find_if(
        slots_, [&](const Slot& one) { return std::ranges::equal(one.contents, bytes); });
    if (slot == slots_.end()) {
      slot = std::ranges::min_element(slots_, {}, &Slot::last_use);
      refill(*slot, bytes);
    }
    slot->last_use = ++uses_;
    return slot->memory.template reserve<Value>(values.size());
  }

 private:
  static constexpr size_t least_bytes = 16 << 10;

  struct Slot {
    std::span<std::byte> contents;  // in `staged`
    Buffer staged{Buffer::Pinned};
    Buffer memory;
    Event copied;
    size_t last_use = 0;
  };

  // The op's own table may change before the copy is made, so that reads from the slot's.
  void refill(Slot& slot, std::span<const std::byte> bytes) {
    if (slot.copied) wait_for(slot.copied.get());
    slot.contents = {};
    const size_t room = std::max(bytes.size(), least_bytes);
    const std::span staged(slot.staged.reserve(room), bytes.size());
    std::ranges::copy(bytes, staged.begin());
    copy(slot.memory.reserve(room), staged.data(), staged.size(), stream_);
    slot.copied = mark(stream_);
    slot.contents = staged;
  }

  cudaStream_t stream_;
  std::array<Slot, 16> slots_;
  size_t uses_ = 0;
};

}  // namespace lockstep::cuda
