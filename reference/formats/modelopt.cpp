#include "base/named.hpp"
#include "model/settings.hpp"
#include "reference/formats/parts.hpp"

// The checkpoints of NVIDIA's Model Optimizer.
namespace lockstep::reference::formats {
namespace {

ScaledLevels by_tensor_or_row(const Parts& parts, size_t /*group*/) {
  ScaledLevels matrix = parts.plain_levels();
  parts.scale_by_tensor_or_row(parts.name + "_scale", matrix);
  return matrix;
}

// The scales have the shape [rows, 1, columns, 1].
ScaledLevels by_square(const Parts& parts, size_t group) {
  ScaledLevels matrix = parts.plain_levels();
  matrix.block_rows = matrix.block_cols = group;
  const size_t rows = matrix.block_row_of(matrix.levels.rows - 1) + 1;
  const size_t cols = parts_of(matrix.levels.cols, group);
  matrix.scales = tabulated(rows, cols,
                            [all = parts.table(parts.name + "_scale", 1, rows * cols).row(0), cols](
                                size_t row, size_t column) { return all[row * cols + column]; });
  return matrix;
}

// Scales in bytes are exponents. Others may be relative to a second scale.
ScaledLevels in_groups(ScaledLevels matrix, const Parts& parts, size_t group) {
  matrix.block_cols = group;
  matrix.scales = parts.by_block(parts.name + "_scale", matrix, "F8_E8M0");
  if (parts.take(parts.name + "_scale").type_name == "F8_E4M3")
    matrix.factor = parts.positive_number(parts.name + "_scale_2");
  return matrix;
}

ScaledLevels fp8_in_groups(const Parts& parts, size_t group) {
  return in_groups(parts.plain_levels(), parts, group);
}

ScaledLevels fp4_in_groups(const Parts& parts, size_t group) {
  return in_groups(parts.fp4_levels(), parts, group);
}

// A byte holds the signed levels of two neighbouring rows.
ScaledLevels int4_in_groups(const Parts& parts, size_t group) {
  const CodedWeight bytes = parts.plain_levels().levels;
  const auto levels = [bytes](RowRange rows) {
    Matrix values(rows, bytes.cols);
    for (size_t row = rows.begin; row < rows.end; ++row) {
      std::ranges::transform(bytes.row(row / 2), values[row].begin(), [row](double byte) {
        return ((static_cast<int>(byte) >> row % 2 * 4 & 15) ^ 8) - 8;
      });
    }
    return values;
  };
  // This one is for the kernel's FP8, and is no factor of the weights.
  if (parts.has(parts.name + "_scale_2")) parts.take(parts.name + "_scale_2");
  return in_groups(
      {.type = "int4", .bits = 4, .levels = computed(2 * bytes.rows, bytes.cols, levels)}, parts,
      group);
}

struct ModelOptKind {
  std::string_view name;  // its quant_algo
  std::string_view stored_type;
  ScaledLevels (*read)(const Parts&, size_t group);
  size_t usual_group = 0;
  std::string_view inputs = {};  // their scheme, which an input_scale makes static
};

constexpr auto modelopt_kinds = std::to_array<ModelOptKind>({
    {"FP8", "F8_E4M3", by_tensor_or_row, 1, "fp8:tensor"},
    {"FP8_PER_CHANNEL_PER_TOKEN", "F8_E4M3", by_tensor_or_row, 1, "fp8:token"},
    {"FP8_PB_WO", "F8_E4M3", by_square, 128, "fp8:128"},  // vLLM rounds its inputs all the same
    {"MXFP8", "F8_E4M3", fp8_in_groups, 32, "mxfp8"},
    {"NVFP4", "U8", fp4_in_groups, 16, "nvfp4"},
    {"NVFP4_AWQ", "U8", fp4_in_groups, 16, "nvfp4"},
    {"W4A16_NVFP4", "U8", fp4_in_groups, 16},
    {"W4A8_NVFP4_FP8", "U8", fp4_in_groups, 32, "fp8:tensor"},
    {"MXFP4", "U8", fp4_in_groups, 32, "mxfp4"},
    {"W4A16_MXFP4", "U8", fp4_in_groups, 32},
    {"W4A8_MXFP4_FP8", "U8", fp4_in_groups, 32, "fp8:tensor"},
    {"W4A16_AWQ", "U8", int4_in_groups, 128},
    {"W4A8_AWQ", "U8", int4_in_groups, 128, "fp8:tensor"},
    {"W8A16", "I8", by_tensor_or_row, 1},
    {"W8A8_SQ_PER_CHANNEL", "I8", by_tensor_or_row, 1, "int8:tensor"},
});

// Null for a module that a mixed checkpoint leaves as it is. Experts go by their block's path.
Json settings_of_module(const Parts& parts, const Json& config) {
  if (field<std::string>(config, "quant_algo") != "MIXED_PRECISION") return config;
  const Json& layers = config.contains("quantized_layers") ? config["quantized_layers"] : config;
  for (std::string path = parts.module; path.find('.') != std::string::npos;) {
    path.erase(path.rfind('.'));
    if (!has_field(layers, path)) continue;
    require_known_settings(layers[path], {"quant_algo group_size pre_quant_scale"});
    return layers[path];
  }
  return nullptr;
}

// An engine multiplies the inputs by these factors before it rounds them. Here they go into the
// weights, and so each column of the inputs has a scale of its own.
void add_factors_of_inputs(const Parts& parts, ScaledLevels& matrix, std::vector<Scheme>& inputs) {
  matrix.column_factors =
      parts.table(parts.module + "pre_quant_scale", 1, matrix.levels.cols).row(0);
  if (inputs.empty()) return;
  Scheme scheme = inputs.front();
  const std::vector<double> of_all = std::exchange(scheme.fixed_scales, {});
  inputs.clear();
  if (!of_all.empty() && scheme.scale_type == Scheme::ScaleType::Any) {
    for (const double factor : matrix.column_factors)
      scheme.fixed_scales.push_back(of_all[0] / std::abs(factor));
    inputs.push_back(scheme);
  }
  // Blocks of scaled inputs are not reproduced, and nor is a product in 16 bits.
  inputs.push_back(scheme.as_noise());
}

}  // namespace

Found read_modelopt(const Parts& parts, const Json& config) {
  const Json settings = settings_of_module(parts, config);
  if (settings.is_null()) return {};
  const ModelOptKind& kind = require_named(
      modelopt_kinds, field<std::string>(settings, "quant_algo"), "ModelOpt's quant_algo");
  if (!parts.levels_are("weight", {kind.stored_type})) return {};
  ScaledLevels matrix =
      kind.read(parts, has_field(settings, "group_size")
                           ? group_size_in(settings, parts.matrix_size(parts.name).second)
                           : kind.usual_group);
  std::vector<Scheme> inputs;
  if (!kind.inputs.empty()) inputs = {parse_scheme(kind.inputs)};
  if (const std::string scale = parts.module + "input_scale"; parts.has(scale) && !inputs.empty())
    inputs[0].fixed_scales = {parts.positive_number(scale)};
  if (parts.has(parts.module + "pre_quant_scale")) add_factors_of_inputs(parts, matrix, inputs);
  return parts.finish(matrix, inputs);
}

}  // namespace lockstep::reference::formats
