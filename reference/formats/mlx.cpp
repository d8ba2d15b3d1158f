#include "base/named.hpp"
#include "reference/formats/parts.hpp"

namespace lockstep::reference::formats {
namespace {

ScaledLevels affine_levels(const Parts& parts, const Json& settings) {
  return parts.packed_levels(field<size_t>(settings, "bits"));
}

ScaledLevels four_bit_floats(const Parts& parts, const Json& /*settings*/) {
  return parts.fp4_levels();
}

ScaledLevels eight_bit_floats(const Parts& parts, const Json& /*settings*/) {
  const CodedWeight codes = parts.packed_levels(8).levels;
  return {
      "fp8", info(WeightType::FP8).bits, ScaledLevels::Spacing::Float,
      transformed(codes, [](double code) { return e4m3.value_of(static_cast<unsigned>(code)); })};
}

struct MlxMode {
  std::string_view name;
  ScaledLevels (*levels)(const Parts&, const Json&);
  std::string_view scale_type;  // of its bytes
};

constexpr auto mlx_modes = std::to_array<MlxMode>({{"affine", affine_levels, ""},
                                                   {"mxfp4", four_bit_floats, "F8_E8M0"},
                                                   {"nvfp4", four_bit_floats, "F8_E4M3"},
                                                   {"mxfp8", eight_bit_floats, "F8_E8M0"}});

// A module may have settings of its own, under its path.
Json settings_in_mlx(const Parts& parts, const Json& config) {
  const std::string path = parts.module.substr(0, parts.module.size() - 1);
  for (const std::string& key : {path, "language_model." + path}) {
    if (has_field(config, key) && config[key].is_object()) return config[key];
  }
  return config;
}

}  // namespace

Found read_mlx(const Parts& parts, const Json& config) {
  if (!parts.levels_are("weight", {"U32"})) return {};
  const Json settings = settings_in_mlx(parts, config);
  const MlxMode& mode =
      require_named(mlx_modes, field<std::string>(settings, "mode", "affine"), "MLX's mode");
  ScaledLevels matrix = mode.levels(parts, settings);
  matrix.block_cols = group_size_in(settings, matrix.levels.cols);
  matrix.scales = parts.by_block(parts.module + "scales", matrix, mode.scale_type);
  if (mode.scale_type.empty()) matrix.offsets = parts.by_block(parts.module + "biases", matrix);
  return parts.finish(matrix);
}

}  // namespace lockstep::reference::formats
