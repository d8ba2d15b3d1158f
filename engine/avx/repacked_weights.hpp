#pragma once

#include <map>
#include <vector>

#include "engine/backend.hpp"

namespace lockstep::avx {

// Room for weights in the layout of integer products, which a backend fills on first use.
class RepackedWeights {
 public:
  explicit RepackedWeights(size_t budget) : budget_(budget) {}

  struct Place {
    std::byte* panels = nullptr;  // null if the budget is spent
    bool is_filled = false;
  };

  Place& place_of(const Weight& weight, size_t bytes);

 private:
  std::byte* take(size_t bytes);

  size_t budget_;
  std::vector<engine::Memory> regions_;
  std::span<std::byte> unused_;  // of the latest region
  std::map<Weight, Place> places_;
};

}  // namespace lockstep::avx
