#pragma once

#include <functional>
#include <memory>

#include "reference/codecs/assembled_weight.hpp"
#include "reference/programs/program.hpp"
#include "reference/tensor/sheet.hpp"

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
  // Whether the second plane of a buffer that no step writes is all zeros, and need not be held.
  virtual bool is_exact(const Buffer& /*buffer*/) const { return false; }
  // A buffer has been given its first values.
  virtual void start(const Buffer& /*buffer*/, std::span<double> /*planes*/) const {}
  // `lanes` has the step's views, and then the same in any second plane.
  virtual void apply(const ProgramStep& step, Lanes lanes) const { step.primitive->apply(lanes); }
  // Many lanes of a dot product at once. `sheets` is in the order of `lanes`.
  virtual void apply(const ProgramStep& /*step*/, std::span<const Sheet> sheets,
                     const Multiply& multiply) const {
    multiply(sheets[1], sheets[2], sheets[0]);
  }
};

// Runs a program on inputs that are given buffer by buffer.
class Machine {
 public:
  // fill(input, first, values) gives an input's values from `first` on, which is 0 but in a tile.
  using Fill = std::function<void(size_t input, size_t first, std::span<double> values)>;

  // Computes the constants, among which are a tile's inputs. Without `multiply`, products are
  // computed a lane at a time.
  Machine(const BoundProgram& bound, const Arithmetic& arithmetic, const Fill& fill = {},
          Multiply multiply = {});

  // Returns the planes of the result. Several threads may run at once.
  std::vector<double> run(const Fill& fill, size_t tile_place = 0) const;
  // How many runs may go on at once, in half of the memory that there is.
  size_t runs_that_fit() const;

 private:
  using Memory = std::vector<std::vector<double>>;  // by buffer

  double bytes_for_a_run() const;
  size_t planes_of(size_t buffer) const;
  std::vector<double> first_values(size_t index, const Fill& fill, size_t tile_place = 0) const;
  void run_step(const ProgramStep& step, const Fill& fill, size_t tile_place, Memory& memory) const;

  const BoundProgram& bound_;
  const Program& program_;
  const Arithmetic& arithmetic_;
  Multiply multiply_;
  mutable Memory constants_;  // only the constructor writes them
};

}  // namespace lockstep::reference
