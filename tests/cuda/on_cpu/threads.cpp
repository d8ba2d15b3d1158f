#include "tests/cuda/on_cpu/threads.hpp"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <deque>
#include <map>
#include <vector>

#include "tests/cuda/on_cpu/card.hpp"
#include "tests/cuda/on_cpu/fiber.hpp"

namespace cuda_on_cpu {

dim3 threadIdx, blockIdx, blockDim;
Order order = is_set_to("CUDA_ON_CPU_ORDER", "backward") ? Order::Backward : Order::Forward;

namespace {

enum class Stop { AtWarpBarrier, AtBlockBarrier, AtEnd };

struct Thread {
  explicit Thread(std::function<void()> body) : fiber(std::move(body)) {}

  Fiber fiber;
  Stop stop = Stop::AtEnd;
  int barrier_line = 0;
  unsigned warp_meetings = 0;
  bool has_awaited = false;
};

// An allocation of its exact size, so that AddressSanitizer sees an access past its end.
using SharedMemory = std::vector<std::byte>;

struct Block {
  const std::function<void()>* kernel = nullptr;
  std::deque<Thread> threads;  // kept from one block to the next
  Thread* running = nullptr;
  SharedMemory dynamic;
  std::map<const void*, SharedMemory> statics;
};

// Never destroyed, as its fibers never end.
Block& block = *new Block;

unsigned in_order(unsigned turn, unsigned count) {
  return order == Order::Forward ? turn : count - 1 - turn;
}

void stop_at(Stop stop) {
  block.running->stop = stop;
  block.running->fiber.pause();
}

// Runs threads [first, first + count) until each has ended or waits for the whole block.
void run_warp(unsigned first, unsigned count) {
  for (unsigned waiting = count; waiting > 0;) {
    waiting = 0;
    for (unsigned turn = 0; turn < count; ++turn) {
      threadIdx.x = first + in_order(turn, count);
      block.running = &block.threads[threadIdx.x];
      if (block.running->stop == Stop::AtEnd) continue;
      block.running->fiber.resume();
      waiting += block.running->stop == Stop::AtWarpBarrier ? 1 : 0;
    }
    require(waiting == 0 || waiting == warp_size, "only some lanes reach a warp-wide instruction");
  }
}

// Threads that have ended count as having arrived, as on a GPU.
bool waits_at_a_barrier() {
  int line = 0;
  for (unsigned index = 0; index < blockDim.x; ++index) {
    const Thread& thread = block.threads[index];
    if (thread.stop == Stop::AtEnd) continue;
    require(line == 0 || line == thread.barrier_line, "threads wait at different barriers");
    line = thread.barrier_line;
  }
  return line != 0;
}

void run_block(const Grid& grid) {
  std::ranges::fill(block.dynamic, std::byte{poison});
  block.statics.clear();
  for (unsigned index = 0; index < grid.threads; ++index) {
    Thread& thread = block.threads[index];
    thread.stop = Stop::AtBlockBarrier;
    thread.warp_meetings = 0;
    thread.has_awaited = !grid.starts_early;
  }
  const unsigned warps = (grid.threads + warp_size - 1) / warp_size;
  do {
    for (unsigned turn = 0; turn < warps; ++turn) {
      const unsigned first = in_order(turn, warps) * warp_size;
      run_warp(first, std::min(warp_size, grid.threads - first));
    }
  } while (waits_at_a_barrier());
}

void run_thread() {
  (*block.kernel)();
  require(block.running->has_awaited, "a kernel starts early and never awaits the one before it");
  stop_at(Stop::AtEnd);
}

}  // namespace

void fail(const char* problem) {
  std::fprintf(stderr, "CUDA on the CPU: %s (block %u, %u; thread %u)\n", problem, blockIdx.x,
               blockIdx.y, threadIdx.x);
  std::abort();
}

void run_grid(const Grid& grid, const std::function<void()>& thread) {
  while (block.threads.size() < grid.threads) block.threads.emplace_back(run_thread);
  block.kernel = &thread;
  block.dynamic = SharedMemory(grid.shared_bytes);
  blockDim = grid.threads;
  for (unsigned y = 0; y < grid.blocks.y; ++y) {
    for (unsigned x = 0; x < grid.blocks.x; ++x) {
      blockIdx = {in_order(x, grid.blocks.x), in_order(y, grid.blocks.y), 0};
      run_block(grid);
    }
  }
}

void meet_block(int source_line) {
  block.running->barrier_line = source_line;
  stop_at(Stop::AtBlockBarrier);
}

void meet_warp() {
  ++block.running->warp_meetings;
  stop_at(Stop::AtWarpBarrier);
}

unsigned warp_meetings() { return block.running->warp_meetings; }

void* static_shared(const void* key, size_t bytes) {
  return block.statics.try_emplace(key, bytes, std::byte{poison}).first->second.data();
}

void* dynamic_shared() { return block.dynamic.data(); }

bool is_shared(const void* at, size_t bytes) {
  const auto* first = static_cast<const std::byte*>(at);
  const auto holds = [&](const SharedMemory& memory) {
    return first >= memory.data() && first + bytes <= memory.data() + memory.size();
  };
  return holds(block.dynamic) ||
         std::ranges::any_of(block.statics, [&](const auto& one) { return holds(one.second); });
}

void note_await() { block.running->has_awaited = true; }

}  // namespace cuda_on_cpu
