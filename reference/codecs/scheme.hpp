#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "reference/codecs/small_floats.hpp"

namespace lockstep::reference {

// How an engine quantises values while it runs: to which levels, and which values share a scale.
struct Scheme {
  // Signed levels lie evenly around 0. Unsigned ones span the values, and have a zero point.
  enum class Levels { Signed, Unsigned, E4M3, E5M2, E2M1 };
  enum class ScaleType { Any, PowerOfTwo, E4M3 };

  // Engines differ in how they get a scale from the values.
  enum class Rule {
    Unknown,        // then the rounding is not reproduced, and counts as noise
    Usual,          // the values just fit: the largest goes to 127, or to the largest float
    HalfRange,      // to 127.5
    SignedExtreme,  // to -128, with a scale of either sign
    OneBitLess,     // PyTorch's reduce_range
    Offset,         // the least value is a level, in place of 0
    PowerUp,        // the next power of two above the usual scale
    PowerDown,      // from the largest value's exponent alone, so that it may be clipped
    PowerNearest,   // the same, after that value is rounded to one fraction bit
    PowerOfLog,     // the same, after that value's logarithm is rounded
    TensorScale,    // block scales in E4M3 are relative to one that fits the whole tensor
  };
  // And in what they work out in fewer bits than f32's. ggml stores its scales in f16.
  enum class Narrow { Nothing, Scale, ScaleAndQuotient, StoredScale };

  static constexpr size_t all = SIZE_MAX;

  Levels levels = Levels::Signed;
  int bits = 8;           // of integer levels
  size_t block_rows = 1;  // `all` is a whole matrix of weights, or the rows of one step
  size_t block_cols = all;
  ScaleType scale_type = ScaleType::Any;
  // A static scale, or one for each equal share of a row. Block scales in E4M3 are relative to it.
  std::vector<double> fixed_scales = {};
  double fixed_zero_point = 0;     // from the middle level
  double largest_size = INFINITY;  // that a scale is made to fit
  // As in LLM.int8(): a column with a value of this size is not rounded.
  double outlier_size = INFINITY;

  Rule rule = Rule::Usual;
  Narrow narrow = Narrow::Nothing;
  const SmallFloat* narrow_type = nullptr;  // the engine's, to which it casts the weights first

  bool operator==(const Scheme&) const = default;

  // Null for integers.
  const SmallFloat* float_type() const;
  // Whether the rounding of one row depends on the others.
  bool joins_rows() const;
  // As parse_scheme() takes it. `row` is the word for a block of one row.
  std::string text(std::string_view row) const;
  // Each way in which engines are known to follow it, given the 16-bit type that they compute in,
  // if any. The commonest comes first.
  std::vector<Scheme> conventions(const SmallFloat* engines_type) const;
  Scheme as_noise() const;
};

// TYPE[:BLOCK][:scale=X][:noise], such as int8:32 or fp8:tensor. docs/quantised.md has the words.
Scheme parse_scheme(std::string_view text);

}  // namespace lockstep::reference
