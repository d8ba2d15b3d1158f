#pragma once

#include <algorithm>
#include <cmath>
#include <span>
#include <string>

#include "model/weight.hpp"

namespace lockstep {

// How finely a type holds values.
struct Fineness {
  // NOLINTNEXTLINE(google-explicit-constructor): a type says all of this
  Fineness(WeightType type)
      : name(info(type).name),
        bits(info(type).bits),
        group(std::min<size_t>(info(type).block_values, 32)),
        underflow(type == WeightType::F32 || type == WeightType::BF16 ? 0 : 0x1p-24) {}

  std::string name;
  int bits;
  size_t group;  // values whose largest sets their step
  double underflow;
  double largest = 0;  // if the step is set by values in other rows too
};

// How well some of a conversion's values match their source's, given the types that hold them.
class WeightFit {
 public:
  // Of ratio(). One row is a small sample, and a K-quant's quiet groups suffer from its loud ones.
  static constexpr double row_limit = 3;

  // `offset` is how much larger a value may have been when it was rounded, as a gain may.
  explicit WeightFit(double offset = 0) : offset_(offset) {}

  void add(std::span<const double> a, const Fineness& a_type, std::span<const double> b,
           const Fineness& b_type) {
    for (size_t i = 0; i < a.size(); ++i) {
      error_ += (b[i] - a[i]) * (b[i] - a[i]);
      source_ += a[i] * a[i];
      overlap_ += a[i] * b[i];
    }
    allowed_ += squared_step(a, a_type) + squared_step(a, b_type);
    count_ += static_cast<double>(a.size());
  }

  void add(const WeightFit& other) {
    error_ += other.error_;
    source_ += other.source_;
    overlap_ += other.overlap_;
    allowed_ += other.allowed_;
    count_ += other.count_;
  }

  // The RMS error over the types' half step. Above 1 fails, and so does NaN.
  double ratio() const { return error_ == 0 ? 0 : std::sqrt(error_ / allowed_); }
  bool agrees() const { return ratio() <= 1; }
  double relative_error() const { return std::sqrt(error_ / source_); }

  // The best factor from source to conversion.
  double slope() const { return overlap_ / source_; }

  // Quantising shrinks values by about the square of its error. A factor beyond that is a fault,
  // even where it is smaller than a step.
  bool is_scaled() const {
    const double excess = slope() - 1;
    const double scatter = std::max(0.0, error_ / source_ - excess * excess);
    return source_ > 0 && std::abs(excess) > 2 * scatter + 6 * std::sqrt(scatter / count_) + 0x1p-8;
  }

 private:
  // The sum over the values of the square of half the gap between the type's levels. Plain rounding
  // gives a third of this.
  double squared_step(std::span<const double> values, const Fineness& type) const {
    const size_t group = type.group;
    const double share = 1 / static_cast<double>(1 << type.bits);
    double sum = 0;
    for (size_t start = 0; start < values.size(); start += group) {
      const auto part = values.subspan(start, std::min(group, values.size() - start));
      double largest = type.largest;
      for (const double value : part) largest = std::max(largest, std::abs(value));
      // A block's f16 scale multiplies levels of up to 2^bits.
      const double step =
          share * (largest + offset_) + type.underflow * (group > 1 ? 1 / share : 1);
      sum += static_cast<double>(part.size()) * step * step;
    }
    return sum;
  }

  double offset_;
  double error_ = 0;
  double source_ = 0;
  double overlap_ = 0;
  double allowed_ = 0;
  double count_ = 0;
};

}  // namespace lockstep
