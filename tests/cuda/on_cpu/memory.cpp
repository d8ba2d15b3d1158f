#include "tests/cuda/on_cpu/memory.hpp"

#include <sanitizer/asan_interface.h>

#include <cstring>
#include <map>
#include <new>

#include "tests/cuda/on_cpu/card.hpp"
#include "tests/cuda/on_cpu/threads.hpp"

namespace cuda_on_cpu {
namespace {

constexpr std::align_val_t alignment{256};  // as cudaMalloc promises

struct Allocation {
  Place place;
  const std::byte* begin;
  size_t bytes;
};

// Never destroyed: static objects of the program may hold allocations.
auto& allocations = *new std::map<const void*, Allocation>;

// An address just past the end counts too, so that a copy from there is refused.
const Allocation* allocation_at(const void* at) {
  const auto after = allocations.upper_bound(at);
  if (after == allocations.begin()) return nullptr;
  const Allocation& found = std::prev(after)->second;
  return at <= found.begin + found.bytes ? &found : nullptr;
}

}  // namespace

void* allocate(Place place, size_t bytes) {
  if (place == Place::Device && bytes > free_device_bytes()) return nullptr;
  void* memory = std::memset(operator new(bytes, alignment), poison, bytes);
  allocations[memory] = {place, static_cast<std::byte*>(memory), bytes};
  if (place == Place::Device) ASAN_POISON_MEMORY_REGION(memory, bytes);
  return memory;
}

bool release(Place place, void* memory) {
  if (!allocations.contains(memory) || allocations[memory].place != place) return false;
  ASAN_UNPOISON_MEMORY_REGION(memory, allocations[memory].bytes);
  allocations.erase(memory);
  operator delete(memory, alignment);
  return true;
}

size_t free_device_bytes() {
  size_t left = card().memory;
  for (const auto& [memory, one] : allocations) left -= one.place == Place::Device ? one.bytes : 0;
  return left;
}

Place place_of(const void* at) {
  const Allocation* found = allocation_at(at);
  return found != nullptr ? found->place : Place::Pageable;
}

bool fits(const void* at, size_t bytes) {
  const Allocation* found = allocation_at(at);
  return found == nullptr ||
         static_cast<size_t>(static_cast<const std::byte*>(at) - found->begin) + bytes <=
             found->bytes;
}

DeviceAccess::DeviceAccess() {
  for (const auto& [memory, one] : allocations) ASAN_UNPOISON_MEMORY_REGION(memory, one.bytes);
}

DeviceAccess::~DeviceAccess() {
  for (const auto& [memory, one] : allocations) {
    if (one.place == Place::Device) ASAN_POISON_MEMORY_REGION(memory, one.bytes);
  }
}

}  // namespace cuda_on_cpu
