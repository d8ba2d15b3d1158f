#include "harness/synth/quantize.hpp"

#include <algorithm>
#include <cmath>
#include <vector>

#include "base/error.hpp"
#include "model/precision.hpp"

namespace lockstep {
namespace {

template <typename Value>
void put(std::byte* at, Value value) {
  std::memcpy(at, &value, sizeof value);
}

using Floats = std::span<const float>;

// Field i of `bits`-wide fields that fill the lowest bits of `run` bytes first.
void put_field(std::byte* bytes, size_t i, size_t bits, size_t run, int value) {
  const size_t per_run = run * 8 / bits;
  bytes[i / per_run * run + i % run] |=
      static_cast<std::byte>((value & ((1 << bits) - 1)) << (i % per_run / run * bits));
}

int level(float value, float scale, int lowest, int highest) {
  return scale == 0 ? 0 : std::clamp(static_cast<int>(std::lround(value / scale)), lowest, highest);
}

float extreme(Floats values) {
  return std::ranges::max(values, {}, [](float value) { return std::abs(value); });
}

// Each value is scale * level - minimum, with unsigned levels.
struct Fit {
  float scale = 0;
  float minimum = 0;
  std::vector<int> levels;
};

// Levels of `bits` bits, with 0 in the middle of them.
Fit fit_centred(Floats values, int bits) {
  const int half = 1 << (bits - 1);
  Fit fit{extreme(values) / static_cast<float>(-half), 0, {}};
  for (const float value : values)
    fit.levels.push_back(level(value, fit.scale, -half, half - 1) + half);
  return fit;
}

// Levels of `bits` bits, from the lowest value (or 0) up.
Fit fit_range(Floats values, int bits) {
  const int top = (1 << bits) - 1;
  const float minimum = std::max(0.0F, -std::ranges::min(values));
  Fit fit{(std::ranges::max(values) + minimum) / static_cast<float>(top), minimum, {}};
  for (const float value : values) fit.levels.push_back(level(value + minimum, fit.scale, 0, top));
  return fit;
}

// A K-quant: runs fitted one by one, whose scales and minimums are then quantised too.
struct NestedFit {
  NestedFit(Floats values, size_t run, Fit (*fit)(Floats, int), int bits, int scale_bits) {
    std::vector<float> run_scales;
    std::vector<float> run_minimums;
    for (size_t start = 0; start < values.size(); start += run) {
      const Fit one = fit(values.subspan(start, run), bits);
      run_scales.push_back(one.scale);
      run_minimums.push_back(one.minimum);
      levels.insert(levels.end(), one.levels.begin(), one.levels.end());
    }
    scales = fit(run_scales, scale_bits);
    minimums = fit_range(run_minimums, scale_bits);
  }

  std::vector<int> levels;
  Fit scales;
  Fit minimums;
};

void put_fields(std::byte* bytes, const std::vector<int>& levels, int shift, size_t bits,
                size_t run) {
  for (size_t i = 0; i < levels.size(); ++i) put_field(bytes, i, bits, run, levels[i] >> shift);
}

void encode_q8_0(Floats values, std::byte* block) {
  const float scale = std::abs(extreme(values)) / 127;
  put(block, to_f16_bits(scale));
  for (size_t i = 0; i < 32; ++i)
    put(block + 2 + i, static_cast<int8_t>(level(values[i], scale, -127, 127)));
}

// Q4_0, Q4_1, Q5_0 and Q5_1.
void encode_nibbles(Floats values, int bits, bool has_minimum, std::byte* block) {
  const Fit fit = has_minimum ? fit_range(values, bits) : fit_centred(values, bits);
  put(block, to_f16_bits(fit.scale));
  if (has_minimum) put(block + 2, to_f16_bits(-fit.minimum));
  block += has_minimum ? 4 : 2;
  if (bits == 5) put_fields(block, fit.levels, 4, 1, 1);
  put_fields(block + (bits == 5 ? 4 : 0), fit.levels, 0, 4, 16);
}

void encode_iq4_nl(Floats values, std::byte* block) {
  constexpr std::array<float, 16> levels = {-127, -104, -83, -65, -49, -35, -22, -10,
                                            1,    13,   25,  38,  53,  69,  89,  113};
  const float scale = extreme(values) / levels[0];
  put(block, to_f16_bits(scale));
  for (size_t i = 0; i < 32; ++i) {
    const auto* nearest = std::ranges::min_element(
        levels, {}, [&](float one) { return std::abs(scale * one - values[i]); });
    put_field(block + 2, i, 4, 16, static_cast<int>(nearest - levels.begin()));
  }
}

void encode_q2_k(Floats values, std::byte* block) {
  const NestedFit fit(values, 16, fit_range, 2, 4);
  for (size_t run = 0; run < 16; ++run)
    block[run] = static_cast<std::byte>(fit.scales.levels[run] | fit.minimums.levels[run] << 4);
  put_fields(block + 16, fit.levels, 0, 2, 32);
  put(block + 80, to_f16_bits(fit.scales.scale));
  put(block + 82, to_f16_bits(fit.minimums.scale));
}

void encode_q3_k(Floats values, std::byte* block) {
  const NestedFit fit(values, 16, fit_centred, 3, 6);
  put_fields(block, fit.levels, 2, 1, 32);
  put_fields(block + 32, fit.levels, 0, 2, 32);
  put_fields(block + 96, fit.scales.levels, 0, 4, 8);
  put_fields(block + 104, fit.scales.levels, 4, 2, 4);
  put(block + 108, to_f16_bits(fit.scales.scale));
}

// Q4_K and Q5_K.
void encode_with_minimums(Floats values, int bits, std::byte* block) {
  const NestedFit fit(values, 32, fit_range, bits, 6);
  put(block, to_f16_bits(fit.scales.scale));
  put(block + 2, to_f16_bits(fit.minimums.scale));
  for (size_t i = 0; i < 8; ++i) {
    const std::vector<int>& six_bits = (i < 4 ? fit.scales : fit.minimums).levels;
    block[4 + i] = static_cast<std::byte>(six_bits[i % 4] | six_bits[4 + i % 4] >> 4 << 6);
    put_field(block + 12, i, 4, 4, six_bits[4 + i % 4]);
  }
  if (bits == 5) put_fields(block + 16, fit.levels, 4, 1, 32);
  put_fields(block + (bits == 5 ? 48 : 16), fit.levels, 0, 4, 32);
}

void encode_q6_k(Floats values, std::byte* block) {
  const NestedFit fit(values, 16, fit_centred, 6, 8);
  put_fields(block, fit.levels, 0, 4, 64);
  put_fields(block + 128, fit.levels, 4, 2, 32);
  for (size_t run = 0; run < 16; ++run)
    put(block + 192 + run, static_cast<int8_t>(fit.scales.levels[run] - 128));
  put(block + 208, to_f16_bits(fit.scales.scale));
}

void encode(WeightType type, std::span<const float> values, std::byte* block) {
  switch (type) {
    case WeightType::F32: return put(block, values[0]);
    case WeightType::F16: return put(block, to_f16_bits(values[0]));
    case WeightType::BF16: return put(block, to_bf16_bits(values[0]));
    case WeightType::Q8_0: return encode_q8_0(values, block);
    case WeightType::Q4_0: return encode_nibbles(values, 4, false, block);
    case WeightType::Q4_1: return encode_nibbles(values, 4, true, block);
    case WeightType::Q5_0: return encode_nibbles(values, 5, false, block);
    case WeightType::Q5_1: return encode_nibbles(values, 5, true, block);
    case WeightType::Q2_K: return encode_q2_k(values, block);
    case WeightType::Q3_K: return encode_q3_k(values, block);
    case WeightType::Q4_K: return encode_with_minimums(values, 4, block);
    case WeightType::Q5_K: return encode_with_minimums(values, 5, block);
    case WeightType::Q6_K: return encode_q6_k(values, block);
    case WeightType::IQ4_NL: return encode_iq4_nl(values, block);
    default: throw Error("weights of type {} cannot be written", info(type).name);
  }
}

}  // namespace

void quantize(WeightType type, std::span<const float> values, std::span<std::byte> out) {
  const WeightTypeInfo& format = info(type);
  for (size_t block = 0; block < values.size() / format.block_values; ++block) {
    encode(type, values.subspan(block * format.block_values, format.block_values),
           &out[block * format.block_bytes]);
  }
}

float round_like(WeightType type, float value) {
  if (type == WeightType::F16) return round_to(Precision::F16, value);
  return type == WeightType::BF16 ? round_to(Precision::Bf16, value) : value;
}

}  // namespace lockstep
