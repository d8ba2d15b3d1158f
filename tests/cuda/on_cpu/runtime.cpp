#include <cuda_runtime.h>
#include <fmt/format.h>

#include <cstring>
#include <map>
#include <utility>

#include "tests/cuda/on_cpu/card.hpp"
#include "tests/cuda/on_cpu/memory.hpp"
#include "tests/cuda/on_cpu/streams.hpp"

// CUDA's runtime calls. Each checks its arguments as the real one is documented to.

struct CUstream_st {};
struct CUevent_st {};

using namespace cuda_on_cpu;

namespace {

constexpr size_t usual_shared_bytes = 48 << 10;

struct Runtime {
  std::mutex in_use;
  std::map<cudaStream_t, std::shared_ptr<Queue>> streams;
  std::map<cudaEvent_t, Mark> events;
  std::map<const void*, size_t> allowed_shared_bytes;  // by kernel
};

// Never destroyed: static objects of the program may hold streams.
Runtime& runtime = *new Runtime;
thread_local cudaError_t last_error = cudaSuccess;

cudaError_t refuse(cudaError_t error) { return last_error = error; }

Mark end_of(cudaStream_t stream) {
  const std::shared_ptr<Queue>& queue = runtime.streams.at(stream);
  return {queue, queue->given()};
}

void wait_until(const Mark& mark) {
  const DeviceAccess access;
  mark.reach();
}

void wait_for_all() {
  for (const auto& [stream, queue] : runtime.streams) wait_until(end_of(stream));
}

cudaError_t enqueue(cudaStream_t stream, std::function<void()> work) {
  Queue* queue = queue_of(stream);
  if (queue == nullptr) return refuse(cudaErrorInvalidResourceHandle);
  queue->add(std::move(work));
  return cudaSuccess;
}

cudaError_t allocate_in(Place place, void** memory, size_t bytes) {
  const auto lock = lock_device();
  *memory = allocate(place, bytes);
  return *memory != nullptr ? cudaSuccess : refuse(cudaErrorMemoryAllocation);
}

cudaError_t free_in(Place place, void* memory) {
  const auto lock = lock_device();
  return memory == nullptr || release(place, memory) ? cudaSuccess : refuse(cudaErrorInvalidValue);
}

}  // namespace

namespace cuda_on_cpu {

std::unique_lock<std::mutex> lock_device() { return std::unique_lock(runtime.in_use); }

Queue* queue_of(cudaStream_t stream) {
  return runtime.streams.contains(stream) ? runtime.streams[stream].get() : nullptr;
}

cudaError_t allow_shared_bytes(const void* kernel, int bytes) {
  const auto lock = lock_device();
  if (bytes < 0 || std::cmp_greater(bytes, card().shared_bytes))
    return refuse(cudaErrorInvalidValue);
  runtime.allowed_shared_bytes[kernel] = static_cast<size_t>(bytes);
  return cudaSuccess;
}

cudaError_t describe_kernel(cudaFuncAttributes* attributes) {
  attributes->ptxVersion = card().architecture;
  return cudaSuccess;
}

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel,
                   std::function<void()> thread) {
  const auto lock = lock_device();
  const Grid grid{config.gridDim, config.blockDim.x, config.dynamicSmemBytes,
                  config.numAttrs > 0 && config.attrs->val.programmaticStreamSerializationAllowed};
  require(config.blockDim.y == 1 && config.blockDim.z == 1 && grid.blocks.z == 1,
          "only threads in x, and blocks in x and y, are implemented");
  const auto is_within = [](unsigned size, unsigned most) { return size > 0 && size <= most; };
  if (!is_within(grid.blocks.x, INT_MAX) || !is_within(grid.blocks.y, UINT16_MAX) ||
      !is_within(grid.threads, most_threads))
    return refuse(cudaErrorInvalidConfiguration);
  const size_t allowed =
      runtime.allowed_shared_bytes.try_emplace(kernel, usual_shared_bytes).first->second;
  if (grid.shared_bytes > allowed || (grid.starts_early && card().architecture < 90))
    return refuse(cudaErrorInvalidValue);
  return enqueue(config.stream, [grid, thread = std::move(thread)] { run_grid(grid, thread); });
}

}  // namespace cuda_on_cpu

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorInvalidValue: return "invalid argument";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidConfiguration: return "invalid launch shape";
    case cudaErrorInsufficientDriver: return "the driver is too old";
    case cudaErrorDevicesUnavailable: return "the device is busy";
    case cudaErrorNoDevice: return "no device";
    case cudaErrorInvalidResourceHandle: return "invalid handle";
  }
  return "unknown error";
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = card().defect == Defect::OldDriver ? 11080 : CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  if (card().defect == Defect::OldDriver) return refuse(cudaErrorInsufficientDriver);
  *count = is_set_to("CUDA_VISIBLE_DEVICES", "") ? 0 : 1;
  return *count > 0 ? cudaSuccess : refuse(cudaErrorNoDevice);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (device != 0) return refuse(cudaErrorInvalidValue);
  // So few that a short context already gives a block of attention several chunks of keys.
  constexpr int multiprocessors = 4;
  *properties = {
      {}, card().architecture / 10, card().architecture % 10, multiprocessors, card().shared_bytes};
  fmt::format_to(properties->name, "emulated {} card", card().name);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr /*attribute*/, int device) {
  *value = card().f32_per_f64;
  return device == 0 ? cudaSuccess : refuse(cudaErrorInvalidValue);
}

cudaError_t cudaSetDevice(int device) {
  if (device != 0) return refuse(cudaErrorInvalidValue);
  return card().defect == Defect::IsBusy ? refuse(cudaErrorDevicesUnavailable) : cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  const auto lock = lock_device();
  wait_for_all();
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const auto lock = lock_device();
  *free = free_device_bytes();
  *total = card().memory;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  return allocate_in(Place::Device, memory, bytes);
}
cudaError_t cudaMallocHost(void** memory, size_t bytes) {
  return allocate_in(Place::Pinned, memory, bytes);
}
cudaError_t cudaFree(void* memory) { return free_in(Place::Device, memory); }
cudaError_t cudaFreeHost(void* memory) { return free_in(Place::Pinned, memory); }

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  const auto lock = lock_device();
  if (!fits(to, bytes) || !fits(from, bytes)) return refuse(cudaErrorInvalidValue);
  return enqueue(stream, [=] { std::memcpy(to, from, bytes); });
}

cudaError_t cudaMemsetAsync(void* memory, int byte, size_t bytes, cudaStream_t stream) {
  const auto lock = lock_device();
  if (!is_on_device(memory, bytes)) return refuse(cudaErrorInvalidValue);
  return enqueue(stream, [=] { std::memset(memory, byte, bytes); });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  const auto lock = lock_device();
  require(flags == cudaStreamNonBlocking, "the default stream is not implemented");
  runtime.streams[*stream = new CUstream_st] = std::make_shared<Queue>();
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const auto lock = lock_device();
  if (queue_of(stream) == nullptr) return refuse(cudaErrorInvalidResourceHandle);
  wait_until(end_of(stream));
  return cudaSuccess;
}

// Its work is still done.
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  if (const cudaError_t error = cudaStreamSynchronize(stream)) return error;
  const auto lock = lock_device();
  runtime.streams.erase(stream);
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event) {
  const auto lock = lock_device();
  if (!runtime.events.contains(event)) return refuse(cudaErrorInvalidResourceHandle);
  return enqueue(stream, [mark = runtime.events[event]] { mark.reach(); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  const auto lock = lock_device();
  runtime.events[*event = new CUevent_st] = {};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  const auto lock = lock_device();
  if (runtime.events.erase(event) == 0) return refuse(cudaErrorInvalidResourceHandle);
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const auto lock = lock_device();
  if (!runtime.events.contains(event) || queue_of(stream) == nullptr)
    return refuse(cudaErrorInvalidResourceHandle);
  runtime.events[event] = end_of(stream);
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  const auto lock = lock_device();
  if (!runtime.events.contains(event)) return refuse(cudaErrorInvalidResourceHandle);
  wait_until(runtime.events[event]);
  return cudaSuccess;
}
