#pragma once

#include <algorithm>
#include <string_view>
#include <vector>

#include "engine/avx/integer_layout.hpp"
#include "engine/ops.hpp"

namespace lockstep::avx {

// With fewer rows, packing them into vectors costs more than it saves.
inline constexpr size_t fewest_packed_rows = 4;

// A product of many rows is cut into panels of outputs. Each takes its weights `panel_depth` inputs
// at a time, so that they stay in cache while up to `panel_rows` rows pass over them.
inline constexpr size_t panel_outputs = 48;
inline constexpr size_t panel_depth = 256;
inline constexpr size_t panel_rows = 256;
// The padding keeps a panel's weight rows out of each other's cache sets.
inline constexpr size_t panel_stride = panel_depth + 16;
inline constexpr size_t panel_scratch = panel_outputs * (panel_stride + panel_rows);

// Attention takes this many keys at a time, for at most this many queries.
inline constexpr size_t chunk_keys = 48;
inline constexpr size_t most_tile_queries = 32;

// Between the decoded keys of a chunk. A head may start and end inside blocks.
constexpr size_t chunk_stride(size_t head_dim) { return rounded_up(head_dim, 32) + 48; }

constexpr size_t attention_scratch(size_t head_dim, size_t slots) {
  return chunk_keys * chunk_stride(head_dim) +
         std::max(slots, (2 * head_dim + chunk_keys) * most_tile_queries);
}

struct Query {
  size_t row;
  size_t head;
};

// For the q8 precision. All are null on a CPU that has no such instructions.
struct IntegerKernels {
  size_t panel_outputs;
  // The blocks of one row go `stride` apart.
  void (*quantize_row)(const float* in, size_t width, WeightType weights, InputBlock* out,
                       size_t stride);
  // The panel's outputs, from `first` on, for up to integer_rows rows.
  void (*multiply)(WeightType type, const std::byte* panel, const InputBlock* x, size_t width,
                   engine::Rows out, size_t first);
};

// One instruction set's kernels. Each runs on the calling thread, on the part that it is given.
struct Kernels {
  std::string_view name;
  bool (*supported)();
  size_t packed_rows;  // how many rows `pack` interleaves

  void (*decode)(const Weight& weight, size_t row, float* out);
  // Outputs [first, last) of a product of a few rows, decoding the weights as it reads them.
  void (*linear_direct)(const engine::Linear& op, size_t first, size_t last);
  // Transposes up to packed_rows rows into in.width x packed_rows, padded with zeros.
  void (*pack)(engine::Rows in, float* packed);
  // One panel of a product of up to panel_rows rows, packed one group after another.
  void (*linear_panel)(const engine::Linear& op, const float* packed, size_t first, float* scratch);
  // Scratch: the bias.
  void (*bias_and_cap)(const engine::Linear& op, size_t row, float* scratch);
  void (*rms_norm)(const float* in, const float* gain, float eps, size_t size, float* out);
  // Scratch: one float for each pair's cosine and sine.
  void (*rope)(const engine::Rope& op, size_t row, float* scratch);
  // For up to packed_rows queries that read the same KV head.
  void (*attention)(const engine::Attention& op, std::span<const Query> queries, float* scratch);
  void (*add)(const engine::Add& op, size_t row);
  void (*gated_activation)(const engine::GatedActivation& op, size_t row);
  IntegerKernels integer;
};

// For an extension of an instruction set that changes only the integer products.
inline Kernels with_integer_kernels(Kernels base, std::string_view name, bool (*supported)(),
                                    const IntegerKernels& integer) {
  base.name = name;
  base.supported = supported;
  base.integer = integer;
  return base;
}

// Those that this CPU can run, fastest first. The last is always "portable".
std::vector<const Kernels*> supported_kernels();

// By name, or the fastest for "auto". Throws if this CPU cannot run them.
const Kernels& choose_kernels(std::string_view name);

}  // namespace lockstep::avx
