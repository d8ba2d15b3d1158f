#pragma once

#include "reference/ops/call.hpp"
#include "reference/programs/machine.hpp"

namespace lockstep::reference {

Operands operands_of_program(const BoundProgram& bound);

// A program that takes each token alone: a norm, RoPE, an activation, a sum.
struct RowProgram {
  static inline const Signature signature{.name = "program", .inputs = {{"x"}}, .repeats = true};

  BoundProgram bound;

  // A row of the result has the arithmetic's planes side by side.
  Matrix run(const Call& call, const Arithmetic& arithmetic) const;
  Matrix formula(const Call& call) const { return run(call, Arithmetic()); }
  Operands operands() const { return operands_of_program(bound); }
  bool is_exact() const { return bound.program->only_moves(); }
};

// A program over a whole sequence, such as a convolution or a scan. It must be causal: a sequence
// that is shorter than the program is filled up with copies of its last row.
struct SequenceProgram {
  static inline const Signature signature{.name = "sequence_program",
                                          .inputs = {{"x", Reads::EarlierRowsToo}},
                                          .kind = OpKind::Sequence,
                                          .repeats = true};

  BoundProgram bound;

  // The result has only the values' plane.
  Matrix run(const Call& call, const Arithmetic& arithmetic) const;
  Matrix formula(const Call& call) const { return run(call, Arithmetic()); }
  Operands operands() const { return operands_of_program(bound); }
};

// A tensor that the engine was given, such as an image's patches or a kernel's operand.
struct InputTensor {
  static inline const Signature signature{"input", {}};

  [[noreturn]] static Matrix formula(const Call& call);
  static Operands operands() { return {}; }
  static bool is_exact() { return true; }
};

// In place of an op that the reference does not have.
struct Unknown {
  static inline const Signature signature{"unknown", {}};

  std::string unknown_op;

  [[noreturn]] Matrix formula(const Call& call) const;
  static Operands operands() { return {}; }
};

}  // namespace lockstep::reference
