#pragma once

#include "reference/ops/programs.hpp"
#include "reference/programs/tiling.hpp"

namespace lockstep::reference {

// A program over whole tensors: a user's formula, or a module that takes no tokens. Each call of it
// is one row. If it has no input but its weights, its rows may instead be the places on its tile
// axis, so that a few can be computed without the others.
struct Formula {
  static inline const Signature signature{
      .name = "formula", .inputs = {{"x"}}, .kind = OpKind::Formula, .repeats = true};

  // Throws if the program has rows in any other way.
  explicit Formula(BoundProgram of_whole_tensors);

  BoundProgram bound;
  std::shared_ptr<const Tiling> tiling;

  // A matrix for each of the arithmetic's planes.
  std::vector<Matrix> run(const Call& call, const Arithmetic& arithmetic) const;
  Matrix formula(const Call& call) const { return std::move(run(call, Arithmetic()).front()); }
  Operands operands() const { return operands_of_program(bound); }
  bool is_exact() const;
};

}  // namespace lockstep::reference
