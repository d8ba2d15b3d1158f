#pragma once

#include "reference/ops/attention.hpp"
#include "reference/ops/elementwise.hpp"
#include "reference/ops/linear.hpp"
#include "reference/ops/norms.hpp"
#include "reference/ops/rope.hpp"

namespace lockstep::reference {

// Every op. One that lacks a `signature`, a `formula`, `operands` or its noise in
// harness/numerics/op_noise.hpp does not compile.
using Op = std::variant<Stored, Embed, RmsNorm, LayerNorm, Linear, Rope, Scores, Softmax, Attention,
                        Add, GatedActivation>;

// Other code asks these questions, and never which op it has.

Matrix evaluate(const Op& op, const Call& call);
const Signature& signature_of(const Op& op);
Operands operands_of(const Op& op);

inline OpKind kind_of(const Op& op) { return signature_of(op).kind; }

// Keys and values are needed for all earlier rows; other inputs only for the rows being computed.
bool reads_history(const Op& op, size_t input);

// Null for an op that is no part of attention.
const AttentionShape* attention_shape(const Op& op);
AttentionShape* attention_shape(Op& op);

// The weight that has a row for each of the op's outputs, or null.
const CodedWeight* output_weights(const Op& op);
CodedWeight* output_weights(Op& op);
// Makes an op that has such a weight compute only some outputs.
void keep_outputs(Op& op, RowRange outputs);

}  // namespace lockstep::reference
