#include "harness/judge/rounding.hpp"

#include <cmath>

namespace lockstep {
namespace {

using namespace reference;

// What ggml's CPU kernels turn the other operand into, for weights or keys of this type.
Grid partner_of(WeightType type) {
  if (info(type).block_values == 1) return grid_of(type);
  if (type == WeightType::Q4_1 || type == WeightType::Q5_1) return Grid::Q8_1;
  return info(type).block_values == 32 ? Grid::Q8_0 : Grid::Q8_K;
}

std::vector<Rounding> for_product(const Linear& op, const Numerics& numerics) {
  std::vector<Rounding> ways;
  if (numerics.precision == Precision::Q8) {
    ways = {{Grid::Q8_0}, {Grid::Q8_K}, {Grid::Int8By32}, {Grid::Int8By64}};
  }
  const Grid partner = partner_of(op.weight.type);
  if (numerics.ggml_kernels && partner != Grid::Exact) ways.push_back({partner});
  ways.emplace_back();  // BLAS rounds nothing
  return ways;
}

// Flash attention sums in f32 from 64 rows on, and a long call runs as graphs of 512.
bool is_in_small_graph(const Timeline& timeline, size_t row) {
  constexpr size_t graph_rows = 512;
  const RowRange step = timeline.step_of(row);
  const size_t first = (row - step.begin) / graph_rows * graph_rows;
  return step.size() - first < 64;
}

std::vector<Rounding> for_ggml_attention(const AttentionShape& shape, const Numerics& numerics,
                                         bool small_graph) {
  const WeightType values = numerics.value_type();
  const bool quantised =
      std::max(info(numerics.cache.type).block_values, info(values).block_values) > 1;
  Rounding way{.input = partner_of(numerics.cache.type), .has_cache_ties = quantised};
  way.f16_value_sum = numerics.f16_value_sum && small_graph && values == WeightType::F16;
  if (numerics.eager_attention && info(values).block_values == 1)
    way.probabilities = parse_precision(info(values).name);

  std::vector<Rounding> ways;
  for (const bool rotates : {true, false}) {
    if (rotates && !(quantised && shape.head_dim % 64 == 0)) continue;
    way.rotates = rotates;
    way.scales_query_first = false;
    ways.push_back(way);
    way.scales_query_first = true;
    const bool scale_is_exact = std::ldexp(1, std::ilogb(shape.scale)) == shape.scale;
    if (way.input != Grid::Exact && !scale_is_exact) ways.push_back(way);
  }
  if (!quantised && way.input != Grid::Exact) ways.push_back({.probabilities = way.probabilities});
  return ways;
}

}  // namespace

std::vector<Rounding> roundings_of(const Node& node, const Numerics& numerics,
                                   const Timeline& timeline, size_t row) {
  if (const auto* product = std::get_if<Linear>(&node.op)) return for_product(*product, numerics);
  if (!numerics.ggml_kernels) return {{}};
  if (const auto* gated = std::get_if<GatedActivation>(&node.op))
    return {{.f16_activation_table = gated->kind != Activation::Silu}};
  if (const AttentionShape* shape = attention_shape(node.op);
      shape != nullptr && reads_history(node.op, 1))
    return for_ggml_attention(*shape, numerics, is_in_small_graph(timeline, row));
  return {{}};
}

}  // namespace lockstep
