#pragma once

#include "reference/ops/op.hpp"

namespace lockstep::reference {

// The op as steps of primitives, any one of which can then be changed. Products and attention have
// none. A program with one input more than the op takes each row's position there.
std::optional<BoundProgram> as_program(const Op& op, size_t cols);

// The op that runs a program.
Op op_of(BoundProgram bound);

}  // namespace lockstep::reference
