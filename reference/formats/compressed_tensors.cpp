#include "base/named.hpp"
#include "model/settings.hpp"
#include "reference/formats/parts.hpp"

// compressed-tensors, which llm-compressor writes.
namespace lockstep::reference::formats {
namespace {

// A target is a module's path, a pattern or the name of a class, and they count in that order.
int closeness(const Parts& parts, const std::string& target) {
  if (target + "." == parts.module) return 3;
  if (target.starts_with("re:")) return parts.module_matches(target.substr(3)) ? 2 : 0;
  const bool is_table = parts.module.find("embed") != std::string::npos;
  return target.find('.') == std::string::npos && (target == "Embedding") == is_table &&
                 target != "lm_head"
             ? 1
             : 0;
}

Json group_of_module(const Parts& parts, const Json& config) {
  const Json groups = field<Json>(config, "config_groups");
  Json best = groups.size() == 1 ? groups.front() : Json();
  int closest = 0;
  for (const Json& group : groups) {
    if (!group.is_object()) throw Error("a preset's name in 'config_groups' is not supported");
    for (const std::string& target : field<std::vector<std::string>>(group, "targets")) {
      if (const int own = closeness(parts, target); own > closest)
        std::tie(closest, best) = std::tie(own, group);
    }
  }
  if (!has_field(best, "weights"))
    throw Error("no entry of 'config_groups' covers '{}'", parts.name);
  return best;
}

void require_known_layout(const Json& config, const Json& group) {
  constexpr auto layouts = std::to_array<Choice<bool>>({{"int-quantized", true},
                                                        {"float-quantized", true},
                                                        {"naive-quantized", true},
                                                        {"pack-quantized", true},
                                                        {"nvfp4-pack-quantized", true},
                                                        {"mxfp4-pack-quantized", true},
                                                        {"mxfp8-quantized", true}});
  require_named(layouts, field(group, "format", field<std::string>(config, "format")),
                "compressed-tensors' format");
  require_known_settings(group, {"targets weights input_activations format"});
}

// Packed integers are stored with half their range added.
ScaledLevels packed_integers(const Parts& parts, size_t bits) {
  const std::vector<double> shape = parts.list(parts.module + "weight_shape");
  if (!(shape.back() >= 1 && shape.back() < INT32_MAX))
    throw Error("tensor '{}weight_shape' holds no shape", parts.module);
  ScaledLevels matrix = parts.packed_levels(bits, static_cast<size_t>(shape.back()));
  matrix.levels =
      transformed(matrix.levels, [half = 1U << (bits - 1)](double level) { return level - half; });
  return matrix;
}

CodedWeight zero_points_of(const Parts& parts, const ScaledLevels& matrix) {
  const std::string name = parts.module + "weight_zero_point";
  if (parts.take(name).type_name != "I32") return parts.by_block(name, matrix);
  const size_t bits = std::max<size_t>(matrix.packed_bits, 1);
  const Fields fields(parts, name, bits, Fields::Along::Columns, matrix.scales.rows,
                      matrix.scales.cols);
  return tabulated(matrix.scales.rows, matrix.scales.cols, [=](size_t row, size_t group) {
    return static_cast<double>(fields.at(row, group)) - (1U << (bits - 1));
  });
}

std::vector<Scheme> inputs_of(const Parts& parts, const Json& group) {
  if (!has_field(group, "input_activations")) return {};
  const Json& arguments = group["input_activations"];
  Scheme scheme = scheme_of_arguments(arguments);
  const std::string zero_point = parts.module + "input_zero_point";
  if (scheme.scale_type == Scheme::ScaleType::E4M3) {
    scheme.fixed_scales = {1 / parts.positive_number(parts.module + "input_global_scale")};
  } else if (field(arguments, "dynamic", Json(false)) == false) {
    scheme.fixed_scales = {parts.positive_number(parts.module + "input_scale")};
    if (parts.has(zero_point) || scheme.levels == Scheme::Levels::Unsigned)
      scheme.fixed_zero_point = parts.list(zero_point).front();
  }
  return {scheme};
}

}  // namespace

Scheme scheme_of_arguments(const Json& arguments) {
  require_known_settings(
      arguments, {"num_bits type symmetric strategy group_size block_structure dynamic scale_dtype",
                  "actorder zp_dtype observer observer_kwargs"});
  const auto bits = field<size_t>(arguments, "num_bits", 8);
  const auto type = field<std::string>(arguments, "type", "int");
  const bool is_float = type == "float" && (bits == 4 || bits == 8);
  if (!is_float && (type != "int" || bits < 2 || bits > 8))
    throw Error("values of type '{}' and {} bits are not supported", type, bits);
  Scheme scheme{
      field(arguments, "symmetric", true) ? Scheme::Levels::Signed : Scheme::Levels::Unsigned,
      static_cast<int>(bits)};
  if (is_float) scheme.levels = bits == 4 ? Scheme::Levels::E2M1 : Scheme::Levels::E4M3;

  const auto strategy = field<std::string>(arguments, "strategy");
  if (strategy == "tensor" || strategy == "attn_head") {
    scheme.block_rows = Scheme::all;
  } else if (strategy == "group" || strategy == "tensor_group") {
    scheme.block_cols = group_size_in(arguments, Scheme::all);
  } else if (strategy == "block") {
    const auto block = field<std::vector<uint32_t>>(arguments, "block_structure");
    if (block.size() != 2 || block[0] == 0 || block[1] == 0)
      throw Error("'block_structure' must be two sizes above 0");
    scheme.block_rows = block[0];
    scheme.block_cols = block[1];
  } else if (strategy != "channel" && strategy != "token") {
    throw Error("the strategy '{}' is not supported", strategy);
  }
  const bool has_exponents = field<std::string>(arguments, "scale_dtype", "").ends_with("uint8");
  if (is_float && (bits == 4 || has_exponents))
    scheme.scale_type =
        strategy == "tensor_group" ? Scheme::ScaleType::E4M3 : Scheme::ScaleType::PowerOfTwo;
  return scheme;
}

Found read_compressed_tensors(const Parts& parts, const Json& config) {
  const bool is_packed = parts.levels_are("weight_packed", {"I32", "U8"});
  if (!is_packed && !parts.levels_are("weight", {"I8", "F8_E4M3", "F8_E5M2"})) return {};
  const Json group = group_of_module(parts, config);
  require_known_layout(config, group);
  const Scheme scheme = scheme_of_arguments(group["weights"]);
  ScaledLevels matrix = !is_packed ? parts.plain_levels()
                        : scheme.float_type() != nullptr
                            ? parts.fp4_levels()
                            : packed_integers(parts, static_cast<size_t>(scheme.bits));
  if (scheme.float_type() == nullptr) {
    matrix.bits = scheme.bits;
    matrix.type = fmt::format("int{}", scheme.bits);
  }
  matrix.block_rows = std::min(scheme.block_rows, matrix.levels.rows);
  matrix.block_cols = std::min(scheme.block_cols, matrix.levels.cols);
  matrix.scales = parts.by_block(parts.module + "weight_scale", matrix, "F8_E8M0");
  if (scheme.scale_type == Scheme::ScaleType::E4M3)
    matrix.factor = 1 / parts.positive_number(parts.module + "weight_global_scale");
  if (scheme.levels == Scheme::Levels::Unsigned || parts.has(parts.module + "weight_zero_point"))
    matrix.zero_points = zero_points_of(parts, matrix);
  if (const std::string order = parts.module + "weight_g_idx"; parts.has(order))
    matrix.group_of_column = parts.groups_of_columns(order, matrix);
  return parts.finish(matrix, inputs_of(parts, group));
}

}  // namespace lockstep::reference::formats
