#include "harness/numerics/rounding.hpp"

#include "harness/numerics/llama_cpp.hpp"
#include "harness/numerics/quantising.hpp"

namespace lockstep {
namespace {

std::vector<Rounding> of_any_engine(const RowOfNode& where) {
  const reference::OpKind kind = reference::kind_of(where.node.op);
  if (kind == reference::OpKind::Product && where.numerics.precision == Precision::Q8)
    return {{Grid::Q8_0}, {Grid::Q8_K}, {Grid::Int8By32}, {Grid::Int8By64}};
  if (kind != reference::OpKind::Attention || !where.has_finer_inputs) return {};
  // An engine may record Q, K and V in f32, and cast them to its 16 bits only as attention starts,
  // as PyTorch's autocast does.
  const Grid grid = where.numerics.precision == Precision::F16 ? Grid::F16 : Grid::Bf16;
  return {{.input = grid, .unrounded_cache = grid}};
}

}  // namespace

std::vector<Rounding> roundings_of(const RowOfNode& where) {
  std::vector<Rounding> ways = of_any_engine(where);
  std::vector<Rounding> last;
  if (where.numerics.ggml_kernels) last = llama_cpp_roundings(where);
  if (last.empty()) last.emplace_back();  // which rounds nothing
  ways.insert(ways.end(), last.begin(), last.end());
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
