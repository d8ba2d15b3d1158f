#pragma once

#include <sanitizer/common_interface_defs.h>

#include <boost/context/fiber.hpp>
#include <boost/context/protected_fixedsize_stack.hpp>
#include <functional>

namespace cuda_on_cpu {

// Runs `body` again and again on a stack of its own, until it pauses. Boost does not tell
// AddressSanitizer when the stack changes, so this does.
class Fiber {
 public:
  explicit Fiber(std::function<void()> body) {
    boost::context::protected_fixedsize_stack allocator(stack_bytes);
    const boost::context::stack_context stack = allocator.allocate();
    own_ = {static_cast<const char*>(stack.sp) - stack.size, stack.size};
    other_side_ = {std::allocator_arg, boost::context::preallocated(stack.sp, stack.size, stack),
                   allocator, [this, body = std::move(body)](boost::context::fiber&& caller) {
                     other_side_ = std::move(caller);
                     arrive(nullptr, &callers_);
                     while (true) body();
                     return std::move(other_side_);
                   }};
  }

  void resume() { switch_to(own_, nullptr); }
  void pause() { switch_to(callers_, &callers_); }

 private:
  static constexpr size_t stack_bytes = 128 << 10;

  struct Stack {
    const void* bottom = nullptr;
    size_t size = 0;
  };

  // On coming back, it notes in `came_from` which stack that was from.
  void switch_to([[maybe_unused]] Stack target, Stack* came_from) {
    void* saved = nullptr;
#ifdef LOCKSTEP_SANITIZE
    __sanitizer_start_switch_fiber(&saved, target.bottom, target.size);
#endif
    other_side_ = std::move(other_side_).resume();
    arrive(saved, came_from);
  }

  static void arrive([[maybe_unused]] void* saved, [[maybe_unused]] Stack* came_from) {
#ifdef LOCKSTEP_SANITIZE
    __sanitizer_finish_switch_fiber(saved, came_from != nullptr ? &came_from->bottom : nullptr,
                                    came_from != nullptr ? &came_from->size : nullptr);
#endif
  }

  boost::context::fiber other_side_;
  Stack own_;
  Stack callers_;
};

}  // namespace cuda_on_cpu
