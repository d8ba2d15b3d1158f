#include "engine/avx/repacked_weights.hpp"

#include <sys/mman.h>

#include <cstdlib>
#include <new>
#include <utility>

namespace lockstep::avx {

RepackedWeights::Place& RepackedWeights::place_of(const Weight& weight, size_t bytes) {
  const auto [found, is_new] = places_.try_emplace(weight);
  if (is_new && bytes <= budget_) {
    found->second.panels = take(rounded_up(bytes, engine::memory_alignment));
    budget_ -= bytes;
  }
  return found->second;
}

// Decode reads every weight once, and with small pages much of its time goes to finding them.
std::byte* RepackedWeights::take(size_t bytes) {
  constexpr size_t huge_page = size_t{2} << 20;
  constexpr size_t least_region = 32 * huge_page;
  if (unused_.size() < bytes) {
    const size_t size = std::max(rounded_up(bytes, huge_page), least_region);
    void* region = std::aligned_alloc(huge_page, size);
    if (region == nullptr) throw std::bad_alloc();
    regions_.emplace_back(static_cast<float*>(region), std::free);
#ifdef MADV_HUGEPAGE
    madvise(region, size, MADV_HUGEPAGE);  // only a hint
#endif
    unused_ = {static_cast<std::byte*>(region), size};
  }
  return std::exchange(unused_, unused_.subspan(bytes)).data();
}

}  // namespace lockstep::avx
