#pragma once

#include "reference/ops/attention.hpp"
#include "reference/ops/elementwise.hpp"
#include "reference/ops/formula.hpp"
#include "reference/ops/indexed.hpp"
#include "reference/ops/linear.hpp"
#include "reference/ops/norms.hpp"
#include "reference/ops/programs.hpp"
#include "reference/ops/recurrent.hpp"
#include "reference/ops/rope.hpp"

namespace lockstep::reference {

// Every op. One that lacks a `signature`, a `formula`, `operands` or its noise in
// harness/numerics/op_noise.hpp does not compile.
using Op = std::variant<InputTensor, Embed, RmsNorm, Linear, Rope, Scores, Softmax, Attention, Add,
                        GatedActivation, Given, Lookup, Choose, IndexedLinear, RowProgram,
                        SequenceProgram, Formula, Convolution, Recurrence, Unknown>;

// Other code asks these questions, and never which op it has.

Matrix evaluate(const Op& op, const Call& call);
const Signature& signature_of(const Op& op);
Operands operands_of(const Op& op);

inline OpKind kind_of(const Op& op) { return signature_of(op).kind; }

Reads reads_of(const Op& op, size_t input);
inline bool reads_other_rows(const Op& op, size_t input) {
  return reads_of(op, input) != Reads::OwnRow;
}

// Whether it reads keys and values, which an engine holds in a cache.
inline bool reads_cache(const Op& op) { return kind_of(op) == OpKind::Attention; }
// Whether it is the whole of attention, and not its scores.
inline bool is_attention(const Op& op) { return std::holds_alternative<Attention>(op); }
// Such an op takes each row alone and spends much of its time on decoding, so more rows are cheap.
inline bool multiplies_by_weights(const Op& op) {
  return kind_of(op) == OpKind::Product || kind_of(op) == OpKind::Experts;
}
// Whether it only passes values on, so that a correct engine gives them exactly.
bool is_exact(const Op& op);
// Whether it is made of steps, which have their own dtypes.
bool has_steps(const Op& op);
// Whether its result changes with how a sequence is cut into forward calls.
bool depends_on_steps(const Op& op);
bool gives_positions(const Op& op);
bool reads_tokens(const Op& op);
// Whether its values can only come from a trace.
inline bool is_input(const Op& op) { return std::holds_alternative<InputTensor>(op); }
// The name of the op that it stands in for if the reference does not have that, and else empty.
std::string_view unknown_op(const Op& op);

// Null for an op that is no part of attention.
const AttentionShape* attention_shape(const Op& op);
AttentionShape* attention_shape(Op& op);

// Each is null for any other op.
inline const Rope* rope_of(const Op& op) { return std::get_if<Rope>(&op); }
inline Rope* rope_of(Op& op) { return std::get_if<Rope>(&op); }
inline const RmsNorm* norm_of(const Op& op) { return std::get_if<RmsNorm>(&op); }
inline RmsNorm* norm_of(Op& op) { return std::get_if<RmsNorm>(&op); }
inline const Formula* formula_of(const Op& op) { return std::get_if<Formula>(&op); }
inline const Recurrence* recurrence_of(const Op& op) { return std::get_if<Recurrence>(&op); }

// The weight that has a row for each of the op's outputs, or null.
const CodedWeight* output_weights(const Op& op);
CodedWeight* output_weights(Op& op);
// The matrices by which it multiplies, also if it picks among them, or the table that it looks in.
const CodedWeight* large_weights(const Op& op);
CodedWeight* large_weights(Op& op);
// Null for an op that cannot have one, and empty for one that has none.
CodedWeight* bias_of(Op& op);
// The real numbers among the settings of an op that is no program, by name.
std::map<std::string_view, double*> scalars_of(Op& op);
// Makes an op that has output weights compute only some outputs.
void keep_outputs(Op& op, RowRange outputs);

}  // namespace lockstep::reference
