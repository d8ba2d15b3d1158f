#include "harness/numerics/rounding.hpp"

#include "harness/numerics/llama_cpp.hpp"
#include "harness/numerics/quantising.hpp"

namespace lockstep {
namespace {

std::vector<Rounding> in_eight_bits(const RowOfNode& where) {
  if (where.numerics.precision != Precision::Q8) return {};
  return {{Grid::Q8_0}, {Grid::Q8_K}, {Grid::Int8By32}, {Grid::Int8By64}};
}

// An engine may record Q, K and V in f32, and cast them to its 16 bits only as attention starts, as
// PyTorch's autocast does.
std::vector<Rounding> cast_late(const RowOfNode& where) {
  if (!where.has_finer_inputs) return {};
  const Grid grid = where.numerics.precision == Precision::F16 ? Grid::F16 : Grid::Bf16;
  return {{.input = grid, .unrounded_cache = grid}};
}

constexpr auto rules_of_any_engine = std::to_array<RoundingRule>(
    {{reference::OpKind::Product, in_eight_bits}, {reference::OpKind::Attention, cast_late}});

}  // namespace

std::vector<Rounding> roundings_of(const RowOfNode& where) {
  std::vector<Rounding> ways;
  bool may_round_nothing = true;
  const auto follow = [&](std::span<const RoundingRule> rules) {
    for (const RoundingRule& rule : rules) {
      if (rule.kind != reference::kind_of(where.node.op)) continue;
      std::ranges::copy(rule.ways(where), std::back_inserter(ways));
      may_round_nothing = may_round_nothing && !rule.is_always_taken;
    }
  };
  follow(rules_of_any_engine);
  if (where.numerics.ggml_kernels) follow(llama_cpp_rules());
  if (may_round_nothing) ways.emplace_back();
  return with_schemes(where, std::move(ways));
}

Numerics numerics_at(const reference::Node& node, Numerics numerics) {
  if (reference::has_steps(node.op)) return numerics;
  const bool is_narrow =
      numerics.precision == Precision::F16 || numerics.precision == Precision::Bf16;
  if (node.type.dtype == reference::Dtype::F32 && is_narrow) numerics.precision = Precision::F32;
  if (node.type.dtype == reference::Dtype::F16) numerics.precision = Precision::F16;
  if (node.type.dtype == reference::Dtype::Bf16) numerics.precision = Precision::Bf16;
  return numerics;
}

}  // namespace lockstep
