#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <vector>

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
      copy(slot->memory.reserve(std::max(bytes.size(), least_bytes)), bytes.data(), bytes.size(),
           stream_);
      slot->contents.assign(bytes.begin(), bytes.end());
    }
    slot->last_use = ++uses_;
    return slot->memory.template reserve<Value>(values.size());
  }

 private:
  static constexpr size_t least_bytes = 16 << 10;

  struct Slot {
    std::vector<std::byte> contents;
    Buffer memory;
    size_t last_use = 0;
  };

  cudaStream_t stream_;
  std::array<Slot, 16> slots_;
  size_t uses_ = 0;
};

}  // namespace lockstep::cuda
