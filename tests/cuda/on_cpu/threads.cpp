#include "tests/cuda/on_cpu/threads.hpp"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>
#include <utility>
#include <vector>

#include "tests/cuda/on_cpu/card.hpp"
#include "tests/cuda/on_cpu/fiber.hpp"

namespace cuda_on_cpu {

dim3 threadIdx, blockIdx, blockDim;
Order order = is_set_to("CUDA_ON_CPU_ORDER", "backward") ? Order::Backward : Order::Forward;

namespace {

enum class Stop { AtWarpBarrier, AtBlockBarrier, AtEnd };

struct Thread {
  Fiber fiber;
  unsigned index = 0;
  Thread* next = nullptr;  // whose turn follows, in the same warp
  Stop stop = Stop::AtEnd;
  int barrier_line = 0;
  unsigned warp_meetings = 0;
  bool has_awaited = false;
};

// An allocation of its exact size, so that AddressSanitizer sees an access past its end.
using SharedMemory = std::vector<std::byte>;

struct Block {
  const std::function<void()>* kernel = nullptr;
  std::vector<Thread> threads;  // kept from one block to the next
  Fiber scheduler;
  Thread* running = nullptr;
  unsigned lanes_waiting = 0;  // of the running warp, for each other
  SharedMemory dynamic;
  std::map<const void*, SharedMemory> statics;
};

// Never destroyed, as its fibers never end.
Block& block = *new Block;

unsigned in_order(unsigned turn, unsigned count) {
  return order == Order::Forward ? turn : count - 1 - turn;
}

// Without a thread, it is the scheduler's turn.
void hand_over(Fiber& from, Thread* to) {
  block.running = to;
  if (to != nullptr) threadIdx.x = to->index;
  from.switch_to(to != nullptr ? to->fiber : block.scheduler);
}

void stop_at(Stop stop) {
  block.running->stop = stop;
  hand_over(block.running->fiber, block.running->next);
}

// Runs threads [first, first + count) until each has ended or waits for the whole block.
void run_warp(unsigned first, unsigned count) {
  Thread* leader = nullptr;
  for (unsigned turn = count; turn-- > 0;) {
    Thread& thread = block.threads[first + in_order(turn, count)];
    if (thread.stop != Stop::AtEnd) thread.next = std::exchange(leader, &thread);
  }
  while (leader != nullptr) {
    hand_over(block.scheduler, leader);
    const unsigned waiting = std::exchange(block.lanes_waiting, 0);
    if (waiting == 0) return;
    require(waiting == warp_size, "only some lanes reach a warp-wide instruction");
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
  for (auto index = static_cast<unsigned>(block.threads.size()); index < grid.threads; ++index)
    block.threads.push_back({Fiber(run_thread, index), index});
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
  ++block.lanes_waiting;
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
