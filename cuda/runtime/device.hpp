#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <string>

// The first visible GPU, and owners for what is made on it. Kernels include this, so it has no fmt.
namespace lockstep::cuda {

// Throws unless the status is a success. `doing` completes "CUDA failed while ...".
void check(cudaError_t status, const char* doing);

struct Device {
  std::string name;
  int architecture = 0;  // 90 for sm_90
  size_t multiprocessors = 0;
  size_t shared_bytes = 0;  // the most that one block may have
  int f32_per_f64 = 0;      // how many times faster f32 is
};

// Whether there is a driver that shows a GPU, usable or not.
bool is_any_gpu_visible();

// Throws, saying why, if there is none that can be used.
const Device& device();
size_t free_bytes();

// A destructor cannot throw, so a failure waits as CUDA's last error for the next `wait_for`.
struct Release {
  void operator()(cudaStream_t stream) const { cudaStreamDestroy(stream); }
  void operator()(cudaEvent_t event) const { cudaEventDestroy(event); }
};
using Stream = std::unique_ptr<CUstream_st, Release>;
using Event = std::unique_ptr<CUevent_st, Release>;

Stream make_stream();
// Marks all that the stream has been given so far.
Event mark(cudaStream_t stream);
void wait_for(cudaStream_t stream);
void wait_for(cudaEvent_t event);

// In the stream's order, and perhaps long after this returns. So both sides must stay as they are
// until the stream has got there, whatever kind of memory they are in.
void copy(void* to, const void* from, size_t bytes, cudaStream_t stream);
// For memory that the caller goes on to use.
void copy_and_wait(void* to, const void* from, size_t bytes, cudaStream_t stream);

void* allocate_on_device(size_t bytes);
// Waits until nothing on the device can be using it.
void free_on_device(void* memory);

// Memory that grows on demand, and forgets what it held when it does.
class Buffer {
 public:
  enum Place { OnDevice, Pinned };

  explicit Buffer(Place place = OnDevice);

  template <typename Value = std::byte>
  Value* reserve(size_t count) {
    if (count * sizeof(Value) > bytes_) grow(count * sizeof(Value));
    return static_cast<Value*>(memory_.get());
  }

 private:
  void grow(size_t bytes);

  Place place_;
  size_t bytes_ = 0;
  std::unique_ptr<void, void (*)(void*)> memory_;
};

}  // namespace lockstep::cuda
