#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <functional>

// A kernel's threads, as fibers that take turns on one CPU thread. Each runs on until it must wait
// for others, so threads drift as far apart as a GPU allows and a missing barrier changes a result.
namespace cuda_on_cpu {

inline constexpr unsigned warp_size = 32;
inline constexpr unsigned most_threads = 1024;  // in a block

// Every bit set, which is NaN in any float type and out of range as an index.
inline constexpr int poison = 0xFF;

// Of the thread that is running.
extern dim3 threadIdx, blockIdx, blockDim;
inline unsigned lane() { return threadIdx.x % warp_size; }

// Ends the program, for what a GPU leaves undefined.
[[noreturn]] void fail(const char* problem);
inline void require(bool holds, const char* problem) {
  if (!holds) fail(problem);
}

enum class Order { Forward, Backward };
// Of blocks, warps and lanes. It is backward if CUDA_ON_CPU_ORDER says so.
extern Order order;

struct Grid {
  dim3 blocks;
  unsigned threads = 0;
  size_t shared_bytes = 0;
  bool starts_early = false;
};

void run_grid(const Grid& grid, const std::function<void()>& thread);

// The rest is for the running thread.

void meet_block(int source_line);
void meet_warp();
unsigned warp_meetings();

// Gives every lane of the warp the values of all.
template <typename Value>
const std::array<Value, warp_size>& exchange(const Value& own) {
  // Two sets, because one lane may reach the next exchange before another has read this one.
  static std::array<Value, warp_size> values[most_threads / warp_size][2];
  auto& set = values[threadIdx.x / warp_size][warp_meetings() % 2];
  set[lane()] = own;
  meet_warp();
  return set;
}

// Both are poisoned for each block.
void* static_shared(const void* key, size_t bytes);
void* dynamic_shared();
bool is_shared(const void* at, size_t bytes);

void note_await();

}  // namespace cuda_on_cpu
