#pragma once

#include <cstddef>
#include <string_view>

namespace cuda_on_cpu {

// What is wrong with a card, for tests of how Lockstep copes.
enum class Defect { None, OldDriver, IsBusy, CublasCannotStart, WrongProducts };

struct Card {
  std::string_view name;
  int architecture = 90;
  int f32_per_f64 = 2;  // in speed
  size_t shared_bytes = 227 << 10;
  size_t memory = size_t{8} << 30;
  Defect defect = Defect::None;
};

// The one that CUDA_ON_CPU_CARD names, or else a Hopper.
const Card& card();

bool is_set_to(const char* variable, std::string_view value);

}  // namespace cuda_on_cpu
