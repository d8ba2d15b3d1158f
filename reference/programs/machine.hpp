#pragma once

#include <functional>
#include <memory>

#include "reference/codecs/assembled_weight.hpp"
#include "reference/programs/program.hpp"

namespace lockstep::reference {

// A program with the weights that one node gives it.
struct BoundProgram {
  std::shared_ptr<const Program> program;
  std::vector<std::shared_ptr<const AssembledWeight>> weights;
};

// How steps are carried out. This one gives exact values. The noise model derives one that keeps a
// second number beside each value, in a plane that follows the buffer's values.
class Arithmetic {
 public:
  virtual ~Arithmetic() = default;

  virtual size_t planes() const { return 1; }
  // A buffer has been given its first values.
  virtual void start(const Buffer& /*buffer*/, std::span<double> /*planes*/) const {}
  // `lanes` has the step's views, and then the same in any second plane.
  virtual void apply(const ProgramStep& step, Lanes lanes) const { step.primitive->apply(lanes); }
};

// Runs a program on inputs that are given buffer by buffer.
class Machine {
 public:
  // Computes the constants.
  Machine(const BoundProgram& bound, const Arithmetic& arithmetic);

  // fill(input, values) gives an input's values. Returns the planes of the result. Several threads
  // may run at once.
  using Fill = std::function<void(size_t input, std::span<double> values)>;
  std::vector<double> run(const Fill& fill) const;
  // How many runs may go on at once, in half of the memory that there is.
  size_t runs_that_fit() const;

 private:
  using Memory = std::vector<std::vector<double>>;  // by buffer

  double bytes_for_a_run() const;
  void run_steps(bool of_constants, const Fill& fill, Memory& memory) const;
  std::vector<double> first_values(const Buffer& buffer, const Fill& fill) const;
  void run_step(const ProgramStep& step, std::span<double* const> starts) const;

  const BoundProgram& bound_;
  const Program& program_;
  const Arithmetic& arithmetic_;
  mutable Memory constants_;  // only the constructor writes them
};

}  // namespace lockstep::reference
