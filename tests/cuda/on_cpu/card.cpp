#include "tests/cuda/on_cpu/card.hpp"

#include <array>
#include <cstdlib>

#include "base/named.hpp"

namespace cuda_on_cpu {
namespace {

constexpr auto cards = std::to_array<Card>({
    {"hopper"},
    {"geforce", 89, 64, 99 << 10},
    {"turing", 75, 32, 64 << 10},
    {"volta", 70, 2, 96 << 10},
    {.name = "small", .f32_per_f64 = 64, .memory = 600 << 20},
    {.name = "old-driver", .defect = Defect::OldDriver},
    {.name = "busy", .defect = Defect::IsBusy},
    {.name = "no-cublas", .defect = Defect::CublasCannotStart},
    {.name = "wrong-products", .defect = Defect::WrongProducts},
});

}  // namespace

const Card& card() {
  static const char* const name = std::getenv("CUDA_ON_CPU_CARD");
  static const Card& chosen =
      name != nullptr ? lockstep::require_named(cards, name, "card") : cards.front();
  return chosen;
}

bool is_set_to(const char* variable, std::string_view value) {
  const char* found = std::getenv(variable);
  return found != nullptr && found == value;
}

}  // namespace cuda_on_cpu
