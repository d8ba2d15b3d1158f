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

Reads reads_of(const Op& op, size_t input) {
  const Signature& signature = signature_of(op);
  const size_t own = signature.repeats ? 0 : input;
  if (own >= signature.inputs.size()) return Reads::OwnRow;
  const Reads reads = signature.inputs[own].reads;
  const AttentionShape* shape = attention_shape(op);
  return reads != Reads::OwnRow && shape != nullptr && !shape->is_causal ? Reads::WholeSequence
                                                                         : reads;
}

bool is_exact(const Op& op) {
  return std::visit(
      [](const auto& one) {
        if constexpr (requires { one.is_exact(); }) return one.is_exact();
        return false;
      },
      op);
}

bool has_steps(const Op& op) {
  return std::visit(
      [](const auto& one) {
        return requires { one.bound; };
      },
      op);
}

bool depends_on_steps(const Op& op) {
  const auto* given = std::get_if<Given>(&op);
  return given != nullptr && given->what == Given::What::LastPositions;
}

bool gives_positions(const Op& op) {
  const auto* given = std::get_if<Given>(&op);
  return given != nullptr && given->what != Given::What::Tokens;
}

bool reads_tokens(const Op& op) {
  return std::holds_alternative<Embed>(op) ||
         (std::holds_alternative<Given>(op) && !gives_positions(op));
}

std::string_view unknown_op(const Op& op) {
  const auto* unknown = std::get_if<Unknown>(&op);
  return unknown != nullptr ? std::string_view(unknown->unknown_op) : "";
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

const CodedWeight* large_weights(const Op& op) {
  return std::visit(
      [&](const auto& one) -> const CodedWeight* {
        if constexpr (requires { one.matrices; }) return &one.matrices;
        if constexpr (requires { one.table; }) return &one.table;
        return output_weights(op);
      },
      op);
}

CodedWeight* large_weights(Op& op) {
  return const_cast<CodedWeight*>(large_weights(std::as_const(op)));
}

CodedWeight* bias_of(Op& op) {
  auto* product = std::get_if<Linear>(&op);
  return product != nullptr ? &product->bias : nullptr;
}

std::map<std::string_view, double*> scalars_of(Op& op) {
  std::map<std::string_view, double*> scalars;
  const auto collect = [&](auto& settings) {
    if constexpr (requires { settings.scale; }) scalars["scale"] = &settings.scale;
    if constexpr (requires { settings.cap; }) scalars["cap"] = &settings.cap;
    if constexpr (requires { settings.eps; }) scalars["epsilon"] = &settings.eps;
  };
  std::visit(collect, op);
  if (AttentionShape* shape = attention_shape(op); reads_cache(op)) collect(*shape);
  return scalars;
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
