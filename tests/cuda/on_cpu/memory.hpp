#pragma once

#include <cstddef>

// Device and pinned memory: each allocation is poisoned, and on the heap at its exact size.
namespace cuda_on_cpu {

enum class Place { Device, Pinned, Pageable };

// Null if the card has no room.
void* allocate(Place place, size_t bytes);
// False unless an allocation of that place starts there.
bool release(Place place, void* memory);
size_t free_device_bytes();

Place place_of(const void* at);
// Whether the bytes end within the allocation in which they start. Pageable ones always do.
bool fits(const void* at, size_t bytes);
inline bool is_on_device(const void* at, size_t bytes) {
  return place_of(at) == Place::Device && fits(at, bytes);
}

// Outside the life of one of these, AddressSanitizer reports any access to device memory.
struct DeviceAccess {
  DeviceAccess();
  DeviceAccess(const DeviceAccess&) = delete;
  DeviceAccess& operator=(const DeviceAccess&) = delete;
  ~DeviceAccess();
};

}  // namespace cuda_on_cpu
