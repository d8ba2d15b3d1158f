#include "engine/avx/integer_layout.hpp"

#include <algorithm>

namespace lockstep::avx {
namespace {

using Quads = std::array<uint32_t, integer_block / 4>;

// One output's place in each of a panel's rows.
class LaneWriter {
 public:
  LaneWriter(std::byte* start, size_t lane, size_t width)
      : next_(start), lane_(lane), width_(width) {}

  template <typename Value>
  void put(Value value) {
    std::memcpy(next_ + lane_ * sizeof value, &value, sizeof value);
    next_ += width_ * sizeof value;
  }

  template <size_t Bits>
  void put_plane(const Quads& quads, int lowest_bit) {
    constexpr uint32_t mask = ((1U << Bits) - 1) * 0x01010101U;
    for (size_t first = 0; first < quads.size(); first += 8 / Bits) {
      uint32_t word = 0;
      for (size_t i = 0; i < 8 / Bits; ++i)
        word |= (quads[first + i] >> lowest_bit & mask) << (i * Bits);
      put(word);
    }
  }

 private:
  std::byte* next_;
  size_t lane_;
  size_t width_;
};

template <WeightType Type>
[[gnu::flatten]] void repack_block(const std::byte* block, LaneWriter out) {
  constexpr PanelLayout layout(Type);
  out.put(load_unaligned<uint16_t>(block + layout.levels.scale_at));
  if (layout.has_minimum) out.put(load_unaligned<uint16_t>(block + layout.levels.minimum_at));
  for (unsigned first = 0; first < engine::block_values<Type>; first += integer_block) {
    Quads quads;
#pragma GCC unroll 4
    for (unsigned i = 0; i < integer_block; i += 8) {
      const engine::LevelsInRun run = engine::read_levels<Type>(block, first + i);
      std::ranges::copy(run.levels.words, &quads[i / 4]);
      if (layout.run_bytes == 0 || i % layout.levels.run_values != 0) continue;
      out.put(static_cast<int8_t>(run.scale));
      if (layout.has_minimum) out.put(static_cast<int8_t>(run.minimum));
    }
    out.put_plane<4>(quads, 0);
    if constexpr (layout.high_bits > 0) out.put_plane<layout.high_bits>(quads, 4);
  }
}

}  // namespace

void repack_panel(const Weight& weight, size_t first, size_t width, std::byte* panel) {
  with_type(weight.type, [&](auto type) {
    if constexpr (engine::block_values < type >> 1) {
      const size_t step = width * PanelLayout(type).bytes_for(engine::block_values<type>);
      const size_t row_bytes = weight.row_bytes();
      for (size_t at = 0; at < row_bytes; at += engine::block_bytes<type>, panel += step) {
        for (size_t lane = 0; lane < width; ++lane) {
          const size_t output = std::min(first + lane, weight.rows - 1);
          repack_block<type>(weight.data + output * row_bytes + at, {panel, lane, width});
        }
      }
    }
  });
}

}  // namespace lockstep::avx
