#pragma once

#include <sanitizer/common_interface_defs.h>

#include <boost/context/fiber.hpp>
#include <boost/context/protected_fixedsize_stack.hpp>

namespace cuda_on_cpu {

// A stack on which work can be left and taken up again. Boost does not tell AddressSanitizer when
// the stack changes, so this does.
class Fiber {
 public:
  // Stands for the stack of whoever first calls `switch_to` on it.
  Fiber() = default;

  // Runs `body` again and again. The `index` staggers the stacks, whose tops would otherwise all
  // compete for the same few lines of the CPU's cache.
  Fiber(void (*body)(), size_t index) {
    constexpr size_t stack_bytes = 128 << 10;
    const size_t unused = index % 32 * 384;
    boost::context::protected_fixedsize_stack allocator(stack_bytes);
    const boost::context::stack_context stack = allocator.allocate();
    char* top = static_cast<char*>(stack.sp);
    bottom_ = top - stack.size;
    size_ = stack.size;
    context_ = {std::allocator_arg,
                boost::context::preallocated(top - unused, stack.size - unused, stack), allocator,
                [body](boost::context::fiber&& previous) {
                  arrive(std::move(previous), nullptr);
                  while (true) body();
                  return boost::context::fiber();
                }};
  }

  // This one must be running. It returns when another switches back to it.
  void switch_to(Fiber& next) {
    void* sanitizer_state = nullptr;
    leaving_ = this;
#ifdef LOCKSTEP_SANITIZE
    __sanitizer_start_switch_fiber(&sanitizer_state, next.bottom_, next.size_);
#endif
    boost::context::fiber previous = std::move(next.context_).resume();
    arrive(std::move(previous), sanitizer_state);
  }

 private:
  static void arrive(boost::context::fiber&& previous, [[maybe_unused]] void* sanitizer_state) {
    leaving_->context_.swap(previous);
#ifdef LOCKSTEP_SANITIZE
    __sanitizer_finish_switch_fiber(sanitizer_state, &leaving_->bottom_, &leaving_->size_);
#endif
  }

  static inline Fiber* leaving_ = nullptr;
  boost::context::fiber context_;  // empty while it runs
  const void* bottom_ = nullptr;
  size_t size_ = 0;
};

}  // namespace cuda_on_cpu
