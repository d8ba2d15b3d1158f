#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "engine/avx/integer_layout.hpp"
#include "engine/avx/kernels.hpp"
#include "engine/avx/kernels/vector_math.hpp"
#include "model/precision.hpp"

// Products of quantised weights with inputs that are rounded to 8 bits. The levels of 32 inputs
// stay in registers while every row passes over them, so one kernel serves prefill and decode.
namespace lockstep::avx::LOCKSTEP_ISA {

// Only VNNI takes levels of 8 bits whole. Elsewhere they would overflow a sum of 16 bits, or be
// read as signed, so they are split into two halves of 4.
#ifdef LOCKSTEP_UNSIGNED_BYTE_PRODUCTS
inline constexpr bool splits_bytes = false;
#else
inline constexpr bool splits_bytes = true;
#endif
inline constexpr size_t integer_outputs = integer_vectors * lanes;
inline constexpr size_t block_quads = integer_block / 4;

// To the same levels as a Q8_0 cache.
LOCKSTEP_SIMD void quantize_row(const float* in, size_t width, WeightType weights, InputBlock* out,
                                size_t stride) {
  const engine::LevelLayout layout = engine::level_layout(weights);
  for (const float* end = in + width; in < end; in += integer_block, out += stride) {
    int32_t largest = 0;  // sizes compare like their bits, and NaN is above them all
    for (size_t i = 0; i < integer_block; ++i)
      largest = std::max(largest, std::bit_cast<int32_t>(in[i]) & INT32_MAX);
    const float scale = std::bit_cast<float>(largest) / 127;
    out->scale = round_to(Precision::F16, scale);
    std::array<int8_t, integer_block> levels{};
    for (size_t i = 0; std::isnormal(scale) && i < integer_block; i += lanes) {
      const Vec steps = load(in + i) * (1 / scale);
      const Vec half =
          splat(0x1.fffffep-2F);  // adding a whole half would round up what is below it
      narrow_i8(__builtin_convertvector(steps + (steps < 0 ? -half : half), Ints), &levels[i]);
    }
    std::memcpy(out->quads.data(), levels.data(), integer_block);

    std::array<int32_t, 2> sums{};
    for (size_t i = 0; i < integer_block / 2; ++i) {
      sums[0] += levels[i];
      sums[1] += levels[integer_block / 2 + i];
    }
    if (layout.run_values == integer_block) sums[0] += sums[1];
    for (size_t run = 0; run < sums.size(); ++run) {
      const float inputs = out->scale * static_cast<float>(layout.minimum_sign * sums[run]);
      out->corrections[run] =
          layout.minimum_sign != 0 ? std::bit_cast<int32_t>(inputs) : -layout.zero * sums[run];
    }
  }
}

LOCKSTEP_SIMD Ints bits_of_quad(const std::byte* plane, size_t bits, size_t quad) {
  const size_t per_word = 8 / bits;
  const auto words = reinterpret_cast<Ints>(load(plane + quad / per_word * 4 * integer_outputs));
  return words >> static_cast<int>(quad % per_word * bits) & ((1 << bits) - 1) * 0x01010101;
}

// 32 weights of `lanes` outputs.
template <WeightType Type>
class WeightLevels {
 public:
  static constexpr PanelLayout layout{Type};

  // `head` and `part` are those of the whole panel, and `lane` is the first output's place in it.
  LOCKSTEP_SIMD void read(const std::byte* head, const std::byte* part, size_t lane) {
#pragma GCC unroll 2
    for (size_t run = 0; run < layout.runs; ++run) {
      const auto of_run = [&](size_t which) {
        return part + (run * layout.head_bytes / 2 + which) * integer_outputs + lane;
      };
      scales_[run] = widen_f16(head + 2 * lane);
      if (layout.run_bytes > 0) scales_[run] *= to_floats(widen_i8(of_run(0)));
      if (!layout.has_minimum) continue;
      minimums_[run] = widen_f16(head + 2 * (integer_outputs + lane));
      if (layout.run_bytes > 0) minimums_[run] *= to_floats(widen_i8(of_run(1)));
    }
    const std::byte* planes = part + layout.run_bytes * integer_outputs + 4 * lane;
#pragma GCC unroll 8
    for (size_t quad = 0; quad < block_quads; ++quad) {
      quads_[quad] = bits_of_quad(planes, 4, quad);
      if constexpr (layout.high_bits > 0) {
        const Ints high = bits_of_quad(planes + 16 * integer_outputs, layout.high_bits, quad);
        if constexpr (is_split) {
          quads_[block_quads + quad] = high;
        } else {
          quads_[quad] |= high << 4;
        }
      }
    }
  }

  LOCKSTEP_SIMD Vec multiply_add(const InputBlock& x, Vec sums) const {
#pragma GCC unroll 2
    for (size_t run = 0; run < layout.runs; ++run) {
      const size_t first = run * run_quads;
      Ints dot = Ints{} + (layout.has_minimum ? 0 : x.corrections[run]);
      dot = add_products<1>(&quads_[first], &x.quads[first], dot);
      if constexpr (is_split)
        dot = add_products<16>(&quads_[block_quads + first], &x.quads[first], dot);
      if (layout.has_minimum)
        sums = fma(minimums_[run], splat(std::bit_cast<float>(x.corrections[run])), sums);
      sums = fma(to_floats(dot) * splat(x.scale), scales_[run], sums);
    }
    return sums;
  }

 private:
  static constexpr size_t run_quads = block_quads / layout.runs;
  static constexpr bool is_split = splits_bytes && layout.high_bits == 4;
  static constexpr size_t quads_in_16_bits = is_split ? 8 : std::min(8 >> layout.high_bits, 8);

  template <int16_t Factor>
  LOCKSTEP_SIMD static Ints add_products(const Ints* weights, const int32_t* inputs, Ints sums) {
#ifdef LOCKSTEP_BYTE_PRODUCTS
    Ints own = Factor == 1 ? sums : Ints{};
#pragma GCC unroll 8
    for (size_t quad = 0; quad < run_quads; ++quad)
      own = add_byte_products(own, weights[quad], Ints{} + inputs[quad]);
    return Factor == 1 ? own : sums + own * Factor;
#else
    Shorts pairs{};
#pragma GCC unroll 8
    for (size_t quad = 0; quad < run_quads; ++quad) {
      pairs += multiply_byte_pairs(weights[quad], Ints{} + inputs[quad]);
      if ((quad + 1) % quads_in_16_bits != 0 && quad + 1 < run_quads) continue;
      sums += multiply_short_pairs(pairs, Shorts{} + Factor);
      pairs = Shorts{};
    }
    return sums;
#endif
  }

  std::array<Ints, (is_split ? 2 : 1) * block_quads> quads_;
  std::array<Vec, layout.runs> scales_;
  std::array<Vec, layout.runs> minimums_;
};

// Adds to sums[row][output].
template <WeightType Type>
LOCKSTEP_SIMD void multiply_levels(const std::byte* panel, const InputBlock* x, size_t rows,
                                   size_t width, float* sums) {
  constexpr PanelLayout layout(Type);
  constexpr size_t part_bytes = layout.part_bytes * integer_outputs;
  // Split levels take twice the registers.
  constexpr size_t at_once = splits_bytes && layout.high_bits == 4 ? 1 : integer_vectors;
  for (size_t block = 0; block < width / engine::block_values<Type>; ++block) {
    const std::byte* head = panel;
    prefetch_ahead(head, layout.head_bytes * integer_outputs);
    panel += layout.head_bytes * integer_outputs;
    for (size_t part = 0; part < layout.parts; ++part, panel += part_bytes, x += rows) {
      prefetch_ahead(panel, part_bytes);
      for (size_t first = 0; first < integer_outputs; first += at_once * lanes) {
        std::array<WeightLevels<Type>, at_once> weights;
#pragma GCC unroll 2
        for (size_t v = 0; v < at_once; ++v) weights[v].read(head, panel, first + v * lanes);
        for (size_t row = 0; row < rows; ++row) {
          float* own = sums + row * integer_outputs + first;
          std::array<Vec, at_once> results;
#pragma GCC unroll 2
          for (size_t v = 0; v < at_once; ++v)
            results[v] = weights[v].multiply_add(x[row], load(own + v * lanes));
#pragma GCC unroll 2
          for (size_t v = 0; v < at_once; ++v) store(own + v * lanes, results[v]);
        }
      }
    }
  }
}

inline void integer_panel(WeightType type, const std::byte* panel, const InputBlock* x,
                          size_t width, engine::Rows out, size_t first) {
  alignas(64) std::array<float, integer_rows * integer_outputs> sums;
  std::fill_n(sums.begin(), out.count * integer_outputs, 0.0F);
  with_type(type, [&](auto constant) {
    if constexpr (engine::block_values < constant >> 1)
      multiply_levels<constant>(panel, x, out.count, width, sums.data());
  });
  for (size_t row = 0; row < out.count; ++row) {
    std::copy_n(&sums[row * integer_outputs], std::min(integer_outputs, out.width - first),
                out.row(row) + first);
  }
}

inline constexpr IntegerKernels integer_kernels{integer_outputs, quantize_row, integer_panel};

}  // namespace lockstep::avx::LOCKSTEP_ISA
