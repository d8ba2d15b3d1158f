#include "reference/ops/op.hpp"

#include <utility>

namespace lockstep::reference {

Matrix evaluate(const Op& op, const Call& call) {
  return std::visit([&](const auto& one) { return one.formula(call); }, op);
}

const Signature& signature_of(const Op& op) {
  return std::visit([](const auto& one) -> const Signature& { return one.signature; }, op);
}

Operands operands_of(const Op& op) {
  return std::visit([](const auto& one) { return one.operands(); }, op);
}

bool reads_history(const Op& op, size_t input) {
  const std::vector<Input>& inputs = signature_of(op).inputs;
  return input < inputs.size() && inputs[input].reads == Reads::EarlierRowsToo;
}

const AttentionShape* attention_shape(const Op& op) {
  return std::visit(
      [](const auto& one) -> const AttentionShape* {
        if constexpr (requires { one.shape; }) return &one.shape;
        return nullptr;
      },
      op);
}

AttentionShape* attention_shape(Op& op) {
  return const_cast<AttentionShape*>(attention_shape(std::as_const(op)));
}

const CodedWeight* output_weights(const Op& op) {
  return std::visit(
      [](const auto& one) -> const CodedWeight* {
        if constexpr (requires { one.first_output; }) return &one.weight;
        return nullptr;
      },
      op);
}

CodedWeight* output_weights(Op& op) {
  return const_cast<CodedWeight*>(output_weights(std::as_const(op)));
}

void keep_outputs(Op& op, RowRange outputs) {
  std::visit(
      [&](auto& one) {
        if constexpr (requires { one.first_output; }) {
          one.weight = one.weight.part(outputs);
          one.first_output += outputs.begin;
        }
      },
      op);
}

}  // namespace lockstep::reference
