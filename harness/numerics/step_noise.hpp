#pragma once

#include "harness/numerics/op_noise.hpp"

// The noise of a program's steps, as arithmetics for its machine.
namespace lockstep::noise {

// How far storing a value may move it.
struct Roundoff {
  // Past this size a value stands for "masked", and has no error that matters.
  static constexpr double largest_meant = 1e30;

  double relative = 0;
  double least = 0;

  double variance_of(double value) const {
    const double variance = square(relative * value) + (value == 0 ? 0 : square(least));
    return std::abs(value) < largest_meant ? variance : 0;
  }
};

// Null for a type of 32 bits or more, and for the engine's own.
const reference::SmallFloat* small_float_of(reference::Dtype dtype);

// Keeps each value's variance beside it. Errors are taken to be independent, which holds well over
// the few steps of a norm or an activation.
class Variances : public reference::Arithmetic {
 public:
  Variances(const reference::Program& program, const Subject& subject);

  size_t planes() const override { return 2; }
  bool is_exact(const reference::Buffer& buffer) const override;
  void start(const reference::Buffer& buffer, std::span<double> planes) const override;
  void apply(const reference::ProgramStep& step, reference::Lanes lanes) const override;
  void apply(const reference::ProgramStep& step, std::span<const reference::Sheet> sheets,
             const reference::Multiply& multiply) const override;

  Roundoff roundoff_of(reference::Dtype dtype) const;

 protected:
  // Adds the step's own rounding to what its inputs have passed on.
  virtual void finish(const reference::ProgramStep& step, reference::Lanes values,
                      reference::Lanes variances) const;

 private:
  // The variance that summing adds to a product, for each unit of these.
  struct Summing {
    double of_squared_terms;
    double of_squared_sum;
  };

  reference::Dtype dtype_of(const reference::ProgramStep& step) const {
    return program_.buffers[step.views[0].buffer].dtype;
  }
  bool is_held_exactly(double value, reference::Dtype dtype) const;
  bool rounds(const reference::ProgramStep& step) const;
  Roundoff roundoff_of_regrouping(const reference::ProgramStep& step) const;
  double variance_of_parts(size_t terms) const;
  Summing summing_of(const reference::ProgramStep& step) const;
  void carry(const reference::ProgramStep& step, reference::Lanes x, reference::Lanes v) const;

  const reference::Program& program_;
  const Subject& subject_;
  // A formula stands for any kernel, and a model's program for the usual ones.
  bool is_formula_ = program_.tile_axis.has_value();
  std::vector<size_t> terms_;  // by buffer of a formula: of the longest sum that it is a copy of
};

// Moves each value by a random share of its variance as soon as it has one. Over the long chains of
// a scan errors are far from independent, and only such runs show how they add up or cancel.
class NoisyRun final : public Variances {
 public:
  // Noise stands for the most that a rounding moves a value, and a draw has a third of its square.
  static constexpr double to_noise = 3;

  NoisyRun(const reference::Program& program, const Subject& subject, uint64_t run)
      : Variances(program, subject), run_(run) {}

  void start(const reference::Buffer& buffer, std::span<double> planes) const override;

 private:
  void finish(const reference::ProgramStep& step, reference::Lanes values,
              reference::Lanes variances) const override;
  void shake(reference::Lane values, reference::Lane variances, uint64_t seed) const;

  uint64_t run_;
};

// Chooses otherwise wherever scores are near a tie, as in a sparse attention's choice of keys.
class OtherChoices final : public Variances {
 public:
  using Variances::Variances;

  static bool can_differ(const reference::Program& program);
  // Widens the noise of each stretch of `width` values in which `other`, which this gave, differs.
  static void allow_for(const Matrix& other, const Matrix& exact, size_t width, Matrix& noise);

 private:
  void finish(const reference::ProgramStep& step, reference::Lanes values,
              reference::Lanes variances) const override;
};

}  // namespace lockstep::noise
