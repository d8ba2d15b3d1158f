#include "reference/formats/parts.hpp"

// Formats of 8-bit and 4-bit floats: transformers' fp8, FBGEMM's and gpt-oss's.
namespace lockstep::reference::formats {
namespace {

bool has_fp8_levels(const Parts& parts) { return parts.levels_are("", {"F8_E4M3", "F8_E5M2"}); }

// Scales may be 8-bit floats too.
bool is_a_scale(const Parts& parts) {
  return std::ranges::any_of(std::array{"_scale", "_scale_inv", ".scale", ".qscale_weight"},
                             [&](const char* ending) { return parts.name.ends_with(ending); });
}

// All of them multiply, also the one that is called an inverse.
std::string name_of_scales(const Parts& parts, bool has_blocks) {
  for (const std::string& name : {parts.name + "_scale_inv", parts.name + "_scale",
                                  parts.module + "scale", parts.module + "qscale_weight"}) {
    if (parts.has(name)) return name;
  }
  return parts.name + (has_blocks ? "_scale_inv" : "_scale");
}

}  // namespace

Found read_fp8(const Parts& parts, const Json& config) {
  if (!has_fp8_levels(parts) || is_a_scale(parts)) return {};
  ScaledLevels matrix = parts.plain_levels();
  const auto block = field(config, "weight_block_size", std::vector<size_t>());
  const std::string scales = name_of_scales(parts, !block.empty());
  // Without blocks, vLLM takes a scale for each token if its kernels can, and else one for all.
  std::vector inputs{parse_scheme("fp8:token"), parse_scheme("fp8:tensor")};
  if (block.empty()) {
    parts.scale_by_tensor_or_row(scales, matrix);
  } else {
    if (block.size() != 2 || block[0] == 0 || block[1] == 0 || block[0] > INT32_MAX ||
        block[1] > INT32_MAX)
      throw Error("'weight_block_size' must be two sizes above 0");
    matrix.block_rows = block[0];
    matrix.block_cols = block[1];
    matrix.scales = parts.by_block(scales, matrix, "F8_E8M0");
    inputs = {parse_scheme(fmt::format("fp8:{}", block[1]))};
  }
  if (field<std::string>(config, "activation_scheme", "dynamic") == "static") {
    const std::string other = parts.module + "activation_scale";
    inputs = {parse_scheme("fp8:tensor")};
    inputs[0].fixed_scales = {
        parts.positive_number(parts.has(other) ? other : parts.module + "input_scale")};
  }
  return parts.finish(matrix, inputs, parts.name);
}

Found read_fbgemm_fp8(const Parts& parts, const Json& config) {
  if (!has_fp8_levels(parts)) return {};
  ScaledLevels matrix = parts.plain_levels();
  parts.scale_by_tensor_or_row(parts.name + "_scale", matrix);
  Scheme inputs = parse_scheme("fp8:token");
  inputs.largest_size = field(config, "activation_scale_ub", 1200.0);
  return parts.finish(matrix, {inputs}, parts.name);
}

// The experts' matrices are stored as [expert, out, block, 16 bytes], with an exponent for each
// block.
Found read_mxfp4(const Parts& parts, const Json& /*config*/) {
  constexpr std::string_view suffix = "_blocks";
  constexpr size_t block = 32;
  if (!parts.name.ends_with(suffix) || !parts.levels_are("", {"U8"})) return {};
  const std::string name = parts.name.substr(0, parts.name.size() - suffix.size());
  const std::vector<size_t>& shape = parts.take(parts.name).shape;
  if (shape.size() != 4 || shape[3] != block / 2)
    throw Error("tensor '{}' must have four axes, the last of {} bytes", parts.name, block / 2);
  ScaledLevels matrix = parts.fp4_levels();
  const size_t groups = shape[2];
  matrix.levels = computed(
      shape[0] * shape[1], groups * block, [by_block = matrix.levels, groups](RowRange rows) {
        Matrix values = by_block.decode({rows.begin * groups, rows.end * groups});
        values.rows = rows;
        values.cols *= groups;
        return values;
      });
  matrix.block_cols = block;
  matrix.scales = parts.by_block(name + "_scales", matrix, "F8_E8M0");
  return {{name, {shape[0], shape[1], groups * block}, matrix.as_weight(), {}, true}};
}

}  // namespace lockstep::reference::formats
