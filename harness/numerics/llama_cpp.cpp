#include "harness/numerics/llama_cpp.hpp"

#include <bit>
#include <numbers>

#include "harness/numerics/f16_sum.hpp"
#include "harness/numerics/op_noise.hpp"

namespace lockstep {
namespace {

using namespace noise;
using enum GgmlDevice::Backend;
using enum WeightType;
using reference::OpKind;
using reference::Scheme;
using std::numbers::sqrt2;

constexpr unsigned any_cuda = Cuda | Rocm;
constexpr double bf16_roundoff = 0x1p-8;
constexpr double cut_to_tf32 = 0x1p-10;  // tensor cores drop an f32's last bits without rounding

// What llama.cpp looks at when it chooses a kernel.
struct Use {
  const RowOfNode& where;
  const Numerics& numerics = where.numerics;
  const GgmlDevice& device = numerics.ggml_device;
  const reference::CodedWeight* weight = reference::large_weights(where.node.op);
  // Of a product's weights, or of attention's keys.
  WeightType type = weight != nullptr ? weight->stored_type().value_or(F16) : numerics.cache.type;
  size_t rows = where.timeline.step_of(where.row).size();

  bool is(std::initializer_list<WeightType> types) const {
    return std::ranges::count(types, type) > 0;
  }
  bool is_quantised() const { return info(type).block_values > 1; }
  bool may_sum_in_f16() const { return !weight->makeup.needs_f32_sum; }
  // Up to 8 rows go to a kernel for vectors.
  bool is_large() const { return rows > 8; }
  bool has_experts() const { return reference::kind_of(where.node.op) == OpKind::Experts; }
  // CUDA multiplies all other quantised types in 8 bits.
  bool lacks_mmq() const { return is({IQ1_M, TQ1_0, TQ2_0, FP8}); }
  bool has_minimum() const { return is({Q4_1, Q5_1, Q2_K, Q4_K, Q5_K}); }
  bool has_offset() const { return has_minimum() || is({Q4_0, Q5_0, IQ1_S}); }

  const reference::AttentionShape& shape() const {
    return *reference::attention_shape(where.node.op);
  }
  bool has_quantised_cache() const {
    return is_quantised() || info(numerics.value_type()).block_values > 1;
  }
  bool is_flash() const { return !numerics.eager_attention; }
};

using Way = std::optional<Rounding>;  // nothing if the kernel is not chosen

Way when(bool is_chosen, const Rounding& way) { return is_chosen ? Way(way) : std::nullopt; }

// What ggml's CPU kernels turn the other operand into, for weights or keys of this type.
Grid partner_of(WeightType type) {
  if (info(type).block_values == 1) return grid_of(type);
  return info(type).block_values == 256 ? Grid::Q8_K : Grid::Q8_0;
}

// Both factors and their product round, and so does a running sum, which holds half of the terms
// on average. Tensor cores round that sum only once for several terms.
Rounding summed_in_f16(const Use& use, double terms_at_once) {
  const double additions = static_cast<double>(use.weight->cols) / terms_at_once;
  return {.term_roundoff = f16_roundoff * std::sqrt(3 + additions / 2)};
}

// NVFP4's scales are found by a search, which is not reproduced.
Rounding in_fp4(WeightType type) {
  Scheme scheme = reference::parse_scheme(info(type).name);
  scheme.rule = Scheme::Rule::PowerOfLog;
  return {.schemes = {type == MXFP4 ? scheme : scheme.as_noise()}};
}

Rounding in_8_bits(const Use& use, Grid grid, BlockSums sums, double term_roundoff = 0) {
  return {.input = grid,
          .term_roundoff = term_roundoff,
          .block_sums = use.has_offset() ? sums : BlockSums::Exact};
}

// Before version 1.0, flash attention sums in f32 only from 64 rows on. A long call runs as graphs
// of 512.
bool is_in_small_graph(const RowOfNode& where) {
  constexpr size_t graph_rows = 512;
  const RowRange step = where.timeline.step_of(where.row);
  const size_t first = (where.row - step.begin) / graph_rows * graph_rows;
  return step.size() - first < 64;
}

Rounding cpu_attention(const Use& use) {
  const WeightType values = use.numerics.value_type();
  Rounding way{.input = partner_of(use.type)};
  if (use.numerics.f16_value_sum && use.device.may_be_before_1_0 && values == F16 &&
      is_in_small_graph(use.where))
    way.value_sum = f16_sum_variance;
  if (!use.is_flash() && info(values).block_values == 1 && !is_fp8(values))
    way.probabilities = parse_precision(info(values).name);
  return way;
}

// The probabilities are in f16, unless the cache is in bf16.
Rounding gpu_attention(const Use& use, Grid query, bool sums_in_f16, double term_roundoff = 0) {
  return {.input = query,
          .probabilities = use.numerics.value_type() == BF16 ? Precision::Bf16 : Precision::F16,
          .value_sum = sums_in_f16 ? f16_sum_variance : nullptr,
          .term_roundoff = term_roundoff};
}

// A quantised cache is expanded to f16.
Rounding attention_in_f16(const Use& use, bool sums_in_f16) {
  return gpu_attention(use, Grid::F16, sums_in_f16, use.is({F16}) ? 0 : f16_roundoff);
}

Way with_query(Rounding way, QueryScaling scaling, const Use& use) {
  const double scale = use.shape().scale;
  const bool scale_is_exact = std::ldexp(1, std::ilogb(scale)) == scale;
  way.query_scaling = scaling;
  return when(way.input != Grid::Exact && !scale_is_exact, way);
}

struct Kernel {
  OpKind kind;  // Product also stands for Experts
  unsigned backends;
  Way (*way)(const Use& use);
};

// Each kind's coarsest kernel comes first. The CPU's rows always apply, because some layers may
// stay there. docs/llama-cpp.md lists the others, and says which have run on a device.
constexpr auto kernels = std::to_array<Kernel>({
    // Blackwell's tensor cores take both factors in FP4.
    {OpKind::Product, Cuda,
     [](const Use& use) {
       const bool is_tiled = use.is_large() || (use.has_experts() && use.rows > 1);
       return use.device.has_fp4 && use.is({MXFP4, NVFP4}) && is_tiled ? Way(in_fp4(use.type))
                                                                       : std::nullopt;
     }},
    {OpKind::Product, Cuda,
     [](const Use& use) {
       static const Scheme in_fp8 = reference::parse_scheme("fp8:tensor").as_noise();
       return when(use.is({FP8}) && use.is_large(), {.schemes = {in_fp8}});
     }},
    {OpKind::Product, Vulkan | Rocm,
     [](const Use& use) {
       const bool is_in_f16 = use.is({F16}) || (use.is_quantised() && use.is_large());
       return when(is_in_f16 && use.may_sum_in_f16(), summed_in_f16(use, 1));
     }},
    // The weights' offset multiplies the sum of the inputs as they were before rounding.
    {OpKind::Product, any_cuda,
     [](const Use& use) {
       const bool takes_sums = use.is({Q4_0, Q4_1, Q5_1, IQ1_S}) ||
                               (use.is({Q5_0}) && !use.is_large()) ||
                               (use.is({Q2_K, Q4_K, Q5_K}) && use.rows > 1);
       const Grid grid = use.is({Q2_K}) ? Grid::Int8By64 : Grid::Q8_0;
       return when(use.device.may_be_before_1_0 && takes_sums,
                   in_8_bits(use, grid, BlockSums::OfUnrounded));
     }},
    // cuBLAS, and the kernel for f16 vectors.
    {OpKind::Product, Cuda,
     [](const Use& use) {
       const bool is_in_f16 = use.is({F16}) || use.lacks_mmq();
       return when(is_in_f16 && use.may_sum_in_f16(), summed_in_f16(use, 8));
     }},
    // cuBLAS on workstation cards.
    {OpKind::Product, any_cuda,
     [](const Use& use) {
       return when(use.device.may_be_from_1_0 && use.lacks_mmq(),
                   {.input = Grid::Bf16, .term_roundoff = bf16_roundoff});
     }},
    {OpKind::Product, Cpu,
     [](const Use& use) {
       const auto sums = use.is({Q4_1, Q5_1}) ? BlockSums::InF16 : BlockSums::Exact;
       return when(use.weight->stored_type() && partner_of(use.type) != Grid::Exact,
                   in_8_bits(use, partner_of(use.type), sums));
     }},
    // Vectorised kernels add up the weights' minimums apart, or the bias that makes their levels
    // unsigned, and take that sum off in f32.
    {OpKind::Product, Cpu,
     [](const Use& use) {
       return when(use.is_quantised(), {.input = partner_of(use.type), .block_sums = BlockSums::InF32});
     }},
    // Kernels in 8 bits keep the scales of inputs, and often of weights, in f16.
    {OpKind::Product, Vulkan | any_cuda,
     [](const Use& use) {
       return when(use.is_quantised(), in_8_bits(use, Grid::Q8_0, BlockSums::InF16, f16_roundoff));
     }},
    {OpKind::Product, any_cuda,
     [](const Use& use) {
       return when(use.is_quantised() && use.rows > 1,
                   in_8_bits(use, use.is({Q2_K}) ? Grid::Int8By64 : Grid::Int8By32,
                             BlockSums::InF16, f16_roundoff));
     }},
    {OpKind::Product, any_cuda,
     [](const Use& use) {
       return when(use.is({F32}) && use.rows >= 4, {.term_roundoff = sqrt2 * cut_to_tf32});
     }},
    // Both factors in f16 and the sum in f32: Metal's kernel_mul_mm, and cuBLAS on Volta.
    {OpKind::Product, AnyGpu,
     [](const Use& use) {
       return when(use.is_large() && !use.is({BF16}),
                   {.input = Grid::F16, .term_roundoff = use.is({F16}) ? 0 : f16_roundoff});
     }},
    // Its kernel for a few rows rounds only the weights.
    {OpKind::Product, Metal,
     [](const Use& use) {
       return when(use.device.may_be_from_1_0 && use.rows > 1 && !use.is({F16, BF16}),
                   {.term_roundoff = f16_roundoff});
     }},
    // Kernels for vectors that round no input still take the offset off at the end.
    {OpKind::Product, AnyGpu,
     [](const Use& use) { return when(use.is_quantised(), {.block_sums = BlockSums::InF32}); }},
    // BLAS rounds nothing.
    {OpKind::Product, Cpu, [](const Use& /*use*/) { return Way(Rounding()); }},

    // The vector kernel multiplies the offset of Q4_0 keys by the sum of Q before its rounding.
    {OpKind::Attention, any_cuda,
     [](const Use& use) {
       constexpr double of_offset = 0x1p-6;
       return when(use.is_flash() && use.is({Q4_0}) && use.rows <= 2, {.term_roundoff = of_offset});
     }},
    // Without flash attention, cuBLAS takes Q and K in bf16, and before version 1.0 in TF32.
    {OpKind::Attention, any_cuda,
     [](const Use& use) {
       const double roundoff = use.device.may_be_from_1_0 ? bf16_roundoff : cut_to_tf32;
       return when(!use.is_flash(), gpu_attention(use, Grid::Exact, true, sqrt2 * roundoff));
     }},
    {OpKind::Attention, Vulkan | Rocm,
     [](const Use& use) { return Way(gpu_attention(use, partner_of(use.type), true)); }},
    {OpKind::Attention, Vulkan | Rocm,
     [](const Use& use) {
       return with_query(gpu_attention(use, partner_of(use.type), true), QueryScaling::Before, use);
     }},
    // Tensor cores. One row with a quantised cache always goes to the vector kernel instead.
    {OpKind::Attention, any_cuda,
     [](const Use& use) {
       const bool is_vector = use.rows == 1 && use.has_quantised_cache() &&
                              std::ranges::count(std::array{64U, 128U, 256U}, use.shape().head_dim) > 0;
       Rounding way = attention_in_f16(use, true);
       way.query_scaling = QueryScaling::InSameType;
       return when(use.is_flash() && !is_vector, way);
     }},
    {OpKind::Attention, Vulkan, [](const Use& use) { return Way(attention_in_f16(use, true)); }},
    {OpKind::Attention, Cpu, [](const Use& use) { return Way(cpu_attention(use)); }},
    {OpKind::Attention, Cpu,
     [](const Use& use) { return with_query(cpu_attention(use), QueryScaling::Before, use); }},
    // Only with a bf16 cache does Metal add up V in f16.
    {OpKind::Attention, Metal,
     [](const Use& use) {
       return Way(use.is({BF16}) ? gpu_attention(use, Grid::Bf16, true)
                                 : attention_in_f16(use, false));
     }},
    {OpKind::Attention, AnyGpu,
     [](const Use& use) { return Way(gpu_attention(use, Grid::Exact, false)); }},
    // The tiled kernel, and BLAS, leave Q as it is.
    {OpKind::Attention, Cpu,
     [](const Use& use) {
       return when(!use.has_quantised_cache() && partner_of(use.type) != Grid::Exact,
                   {.probabilities = cpu_attention(use).probabilities});
     }},

    {OpKind::Activation, Cpu, [](const Use& /*use*/) { return Way({.f16_gelu_table = true}); }},

    // Fast sines and cosines are off by up to this much, however small they are.
    {OpKind::Rope, AnyGpu, [](const Use& /*use*/) { return Way({.term_roundoff = 0x1p-21}); }},

    // Long steps are scanned in chunks, by matrix products: in f16 for Mamba 2, and with each
    // factor as two bf16 parts for the delta rule.
    {OpKind::Sequence, any_cuda,
     [](const Use& use) {
       const auto* scan = reference::recurrence_of(use.where.node.op);
       if (scan == nullptr) return Way();
       return scan->is_delta_rule ? when(use.rows >= 64, {.term_roundoff = square(bf16_roundoff)})
                            : when(use.rows > 128, {.term_roundoff = f16_roundoff});
     }},
});

// Half a step, relative to a typical value. A block's largest value sets its step.
double roundoff_in(WeightType type) {
  constexpr double largest_of_block = 2.5;
  return std::ldexp(info(type).block_values > 1 ? largest_of_block : 1, -info(type).bits);
}

// The engine rounds other values than the formula has, so none of this can be reproduced. It rounds
// the latent for the cache, Q to suit that, and the inputs of two products to suit the weights.
Rounding absorbed_product(const Use& use) {
  const WeightType inputs = use.is_quantised() ? Q8_0 : use.type;
  return {.term_roundoff = std::sqrt(2 * square(roundoff_in(use.numerics.cache.type)) +
                                     2 * square(roundoff_in(inputs)))};
}

// llama.cpp may keep a quantised cache in a Hadamard basis, whichever kernel reads it.
std::vector<Rounding> with_quantised_cache(const Use& use, std::vector<Rounding> plain) {
  for (Rounding& way : plain) way.has_cache_ties = true;
  const size_t head_dim = use.shape().head_dim;
  if (head_dim % 64 != 0) return plain;
  std::vector<Rounding> ways = plain;
  for (Rounding& way : ways) {
    // Keys are rotated by the largest power of two that divides a head, and values by 64.
    way.key_rotation = use.is_quantised() ? 1U << std::countr_zero(head_dim) : 0;
    way.value_rotation = info(use.numerics.value_type()).block_values > 1 ? 64 : 0;
  }
  ways.insert(ways.end(), plain.begin(), plain.end());
  return ways;
}

}  // namespace

std::vector<Rounding> llama_cpp_roundings(const RowOfNode& where) {
  const Use use{where};
  const OpKind kind = use.has_experts() ? OpKind::Product : reference::kind_of(where.node.op);
  if (kind == OpKind::Product && use.weight->makeup.is_absorbed) return {absorbed_product(use)};
  const unsigned backends = Cpu | (use.numerics.ggml_gpu_kernels ? use.device.backends : 0);
  std::vector<Rounding> ways;
  for (const Kernel& kernel : kernels) {
    if (kernel.kind != kind || (kernel.backends & backends) == 0) continue;
    if (const Way way = kernel.way(use); way && std::ranges::count(ways, *way) == 0)
      ways.push_back(*way);
  }
  const bool has_quantised_cache = kind == OpKind::Attention && use.has_quantised_cache();
  return has_quantised_cache ? with_quantised_cache(use, std::move(ways)) : ways;
}

}  // namespace lockstep
