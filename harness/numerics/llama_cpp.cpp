#include "harness/numerics/llama_cpp.hpp"

#include <bit>

#include "harness/numerics/op_noise.hpp"
#include "reference/codecs/small_floats.hpp"

namespace lockstep {
namespace {

using namespace noise;

// What ggml's CPU kernels turn the other operand into, for weights or keys of this type.
Grid partner_of(WeightType type) {
  if (info(type).block_values == 1) return grid_of(type);
  if (type == WeightType::Q4_1 || type == WeightType::Q5_1) return Grid::Q8_1;
  return info(type).block_values == 256 ? Grid::Q8_K : Grid::Q8_0;
}

// A GPU multiplies matrices in f16, and adds up each sum in f16 too. Up to 8 rows go to a kernel
// for vectors, which does so only for f16 weights. Quantised weights may meet 8-bit inputs, whose
// blocks keep their sums in f16.
std::vector<Rounding> ggml_gpu_product(const RowOfNode& where, WeightType type) {
  constexpr size_t most_rows_as_vectors = 8;
  const auto inputs = static_cast<double>(reference::large_weights(where.node.op)->cols);
  std::vector<Rounding> ways;
  if (type == WeightType::F16 || where.timeline.step_of(where.row).size() > most_rows_as_vectors)
    // Both factors and their product round, and so does a running sum, which holds half of the
    // terms on average.
    ways.push_back({.term_roundoff = f16_roundoff * std::sqrt(3 + inputs / 2)});
  if (info(type).block_values > 1) {
    for (const Grid grid : {Grid::Q8_0, Grid::Int8By32})
      ways.push_back({.input = grid, .term_roundoff = 4 * f16_roundoff});
  }
  return ways;
}

// Half a step, relative to a typical value. A block's largest value sets its step.
double roundoff_in(WeightType type) {
  constexpr double largest_of_block = 2.5;
  return std::ldexp(info(type).block_values > 1 ? largest_of_block : 1, -info(type).bits);
}

// The engine rounds other values than the formula has, so none of this can be reproduced. It rounds
// the latent for the cache, Q to suit that, and the inputs of two products to suit the weights.
Rounding absorbed_product(const RowOfNode& where, WeightType type) {
  const WeightType inputs = info(type).block_values > 1 ? WeightType::Q8_0 : type;
  return {.term_roundoff = std::sqrt(2 * square(roundoff_in(where.numerics.cache.type)) +
                                     2 * square(roundoff_in(inputs)))};
}

// Large steps may go to BLAS instead, which rounds nothing.
std::vector<Rounding> ggml_product(const RowOfNode& where) {
  const reference::CodedWeight& weight = *reference::large_weights(where.node.op);
  const auto type = weight.stored_type();
  if (weight.makeup.is_absorbed) return {absorbed_product(where, type.value_or(WeightType::F16))};
  std::vector<Rounding> ways;
  if (where.numerics.ggml_gpu_kernels)
    ways = ggml_gpu_product(where, type.value_or(WeightType::F16));
  if (type && partner_of(*type) != Grid::Exact) ways.push_back({partner_of(*type)});
  return ways;
}

std::vector<Rounding> ggml_activation(const RowOfNode& /*where*/) {
  return {{.f16_gelu_table = true}};
}

// Flash attention sums in f32 from 64 rows on, and a long call runs as graphs of 512.
bool is_in_small_graph(const Timeline& timeline, size_t row) {
  constexpr size_t graph_rows = 512;
  const RowRange step = timeline.step_of(row);
  const size_t first = (row - step.begin) / graph_rows * graph_rows;
  return step.size() - first < 64;
}

// Flash attention adds up each column of V key by key in f16, and rescales the sum at each new
// highest score. Three errors come of that: each addition's rounding, which is at most its addend;
// the drift where addends of one sign are all rounded the same way; and addends below half the
// sum's spacing, which are lost whole. Threads divide the keys, so the worst running total of
// those counts. docs/method.md gives the weight of each.
double f16_sum_variance(std::span<const size_t> keys, std::span<const double> probabilities,
                        std::span<const double> times_seen, std::span<const double> v) {
  double sum = 0;
  double highest = 0;
  double variance = 0;
  double one_way = 0;
  double swamped = 0;
  double most_swamped = 0;
  for (const size_t key : keys) {
    const double p = probabilities[key] / times_seen[key];
    if (p == 0) continue;
    if (p > highest) variance += square(f16_roundoff * sum);
    highest = std::max(highest, p);
    const double addend = p * v[key];
    const bool is_swamped =
        std::abs(addend) < f16_roundoff * highest * reference::power_of_two_in(sum / highest);
    (is_swamped ? swamped : sum) += addend;
    most_swamped = std::max(most_swamped, std::abs(swamped));
    const double error =
        std::min(std::abs(addend), std::max(f16_roundoff * std::abs(sum), f16_underflow * highest));
    variance += square(error);
    one_way += is_swamped ? 0 : std::copysign(error, addend);
  }
  return variance + square(one_way / 3) + square(most_swamped / 2);
}

std::vector<Rounding> ggml_attention(const RowOfNode& where) {
  const reference::AttentionShape& shape = *reference::attention_shape(where.node.op);
  const Numerics& numerics = where.numerics;
  const WeightType values = numerics.value_type();
  const bool keys_in_blocks = info(numerics.cache.type).block_values > 1;
  const bool values_in_blocks = info(values).block_values > 1;
  const bool quantised = keys_in_blocks || values_in_blocks;
  Rounding way{.input = partner_of(numerics.cache.type), .has_cache_ties = quantised};
  if (numerics.f16_value_sum && values == WeightType::F16 &&
      is_in_small_graph(where.timeline, where.row))
    way.value_sum = f16_sum_variance;
  if (numerics.eager_attention && !values_in_blocks && !is_fp8(values))
    way.probabilities = parse_precision(info(values).name);
  // A GPU weighs and adds up V in f16 in steps of any size.
  if (numerics.ggml_gpu_kernels) {
    way.value_sum = f16_sum_variance;
    if (way.probabilities == Precision::F32) way.probabilities = Precision::F16;
  }

  std::vector<Rounding> ways;
  for (const bool rotates : {true, false}) {
    if (rotates && !(quantised && shape.head_dim % 64 == 0)) continue;
    // Keys are rotated by the largest power of two that divides a head, and values by 64.
    way.key_rotation = rotates && keys_in_blocks ? 1U << std::countr_zero(shape.head_dim) : 0;
    way.value_rotation = rotates && values_in_blocks ? 64 : 0;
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

std::span<const RoundingRule> llama_cpp_rules() {
  static constexpr auto rules =
      std::to_array<RoundingRule>({{reference::OpKind::Product, ggml_product},
                                   {reference::OpKind::Experts, ggml_product},
                                   {reference::OpKind::Attention, ggml_attention, true},
                                   {reference::OpKind::Activation, ggml_activation, true}});
  return rules;
}

}  // namespace lockstep
