#pragma once

#include <string_view>
#include <vector>

#include "engine/ops.hpp"

namespace lockstep::avx {

// A product of many rows is cut into panels of outputs. Each takes its weights `panel_depth` inputs
// at a time, so that they stay in cache while up to `panel_rows` rows pass over them.
inline constexpr size_t panel_outputs = 48;
inline constexpr size_t panel_depth = 256;
inline constexpr size_t panel_rows = 256;
// The padding keeps a panel's weight rows out of each other's cache sets.
inline constexpr size_t panel_stride = panel_depth + 16;
inline constexpr size_t panel_scratch = panel_outputs * (panel_stride + panel_rows);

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
  // Keys and values are the op's in f32. Scratch: one float for each visible key.
  void (*attention)(const engine::Attention& op, engine::Rows keys, engine::Rows values, size_t row,
                    size_t head, float* scratch);
  void (*add)(const engine::Add& op, size_t row);
  void (*gated_activation)(const engine::GatedActivation& op, size_t row);
};

// Those that this CPU can run, fastest first. The last is always "portable".
std::vector<const Kernels*> supported_kernels();

// By name, or the fastest for "auto". Throws if this CPU cannot run them.
const Kernels& choose_kernels(std::string_view name);

}  // namespace lockstep::avx
