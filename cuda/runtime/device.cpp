#include "cuda/runtime/device.hpp"

#include "base/error.hpp"

namespace lockstep::cuda {
namespace {

constexpr int oldest_architecture = 75;

void require_driver_and_device() {
  int driver = 0;
  check(cudaDriverGetVersion(&driver), "looking for a driver");
  if (driver == 0) throw Error("no NVIDIA driver is installed");
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver) {
    throw Error("the NVIDIA driver supports CUDA {}.{}, and this build needs {}", driver / 1000,
                driver % 1000 / 10, CUDART_VERSION / 1000);
  }
  if (status == cudaErrorNoDevice) throw Error("no NVIDIA GPU is visible");
  check(status, "looking for a GPU");
}

Device find_device() {
  require_driver_and_device();
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, 0), "asking about the GPU");
  Device found{properties.name, 10 * properties.major + properties.minor,
               static_cast<size_t>(properties.multiProcessorCount),
               properties.sharedMemPerBlockOptin};
  check(cudaDeviceGetAttribute(&found.f32_per_f64, cudaDevAttrSingleToDoublePrecisionPerfRatio, 0),
        "asking about the GPU");
  if (found.architecture < oldest_architecture) {
    throw Error("the {} is sm_{}, and sm_{} or later is needed", found.name, found.architecture,
                oldest_architecture);
  }
  check(cudaSetDevice(0), "opening the GPU");
  return found;
}

void free_pinned(void* memory) {
  cudaDeviceSynchronize();
  cudaFreeHost(memory);
}

}  // namespace

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that it is reported once
  throw Error("CUDA failed while {}: {}", doing, cudaGetErrorString(status));
}

bool is_any_gpu_visible() {
  int driver = 0;
  int count = 0;
  const bool is_visible = cudaDriverGetVersion(&driver) == cudaSuccess && driver > 0 &&
                          cudaGetDeviceCount(&count) != cudaErrorNoDevice;
  cudaGetLastError();  // device() says what is wrong
  return is_visible;
}

const Device& device() {
  static const Device found = find_device();
  return found;
}

size_t free_bytes() {
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "asking for the free memory");
  return free;
}

Stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "making a stream");
  return Stream(stream);
}

Event mark(cudaStream_t stream) {
  cudaEvent_t made = nullptr;
  check(cudaEventCreateWithFlags(&made, cudaEventDisableTiming), "making an event");
  Event event(made);
  check(cudaEventRecord(made, stream), "recording an event");
  return event;
}

void wait_for(cudaStream_t stream) {
  check(cudaStreamSynchronize(stream), "computing");
  check(cudaGetLastError(), "releasing a resource");
}

void wait_for(cudaEvent_t event) { check(cudaEventSynchronize(event), "computing"); }

void copy(void* to, const void* from, size_t bytes, cudaStream_t stream) {
  if (bytes > 0) check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "copying");
}

void copy_and_wait(void* to, const void* from, size_t bytes, cudaStream_t stream) {
  copy(to, from, bytes, stream);
  wait_for(stream);
}

void* allocate_on_device(size_t bytes) {
  void* memory = nullptr;
  const cudaError_t status = cudaMalloc(&memory, bytes);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    throw Error(
        "the {} has too little memory: {:.0f} MB more are needed and {:.0f} MB are free; try fewer "
        "tokens, smaller --steps or the CPU",
        device().name, static_cast<double>(bytes) / 1e6, static_cast<double>(free_bytes()) / 1e6);
  }
  check(status, "allocating memory");
  return memory;
}

void free_on_device(void* memory) {
  cudaDeviceSynchronize();
  cudaFree(memory);
}

Buffer::Buffer(Place place)
    : place_(place), memory_(nullptr, place == OnDevice ? free_on_device : free_pinned) {}

void Buffer::grow(size_t bytes) {
  // Needs that grow with the context would otherwise reallocate at every step.
  bytes = std::max(bytes, bytes_ + bytes_ / 4);
  bytes_ = 0;
  memory_.reset();
  void* memory = nullptr;
  if (place_ == OnDevice) {
    memory = allocate_on_device(bytes);
  } else {
    check(cudaMallocHost(&memory, bytes), "pinning host memory");
  }
  memory_.reset(memory);
  bytes_ = bytes;
}

}  // namespace lockstep::cuda
