#include "base/named.hpp"
#include "model/settings.hpp"
#include "reference/formats/parts.hpp"

// GPTQ and AWQ. Both store their levels, zero points and scales with the outputs along the rows.
namespace lockstep::reference::formats {
namespace {

// Sets the scales and the size of a block. Returns the number of groups.
size_t read_scales_by_group(const Parts& parts, ScaledLevels& matrix, size_t group_size) {
  const size_t outputs = matrix.levels.rows;
  const size_t groups = parts_of(matrix.levels.cols, group_size);
  parts.table(parts.module + "scales", groups, outputs);
  matrix.block_cols = group_size;
  matrix.scales =
      tabulated(outputs, groups,
                [stored = Elements(parts.take(parts.module + "scales")), outputs](
                    size_t output, size_t group) { return stored[group * outputs + output]; });
  return groups;
}

// GPTQModel can give some modules settings of their own, by a pattern.
Json settings_of_module(const Json& config, const Parts& parts) {
  Json settings = config;
  const Json patterns = field(config, "dynamic", Json::object());
  for (const auto& [pattern, own] : patterns.items()) {
    if (pattern.starts_with("-:") || !own.is_object() ||
        !parts.module_matches(pattern.substr(pattern.starts_with("+:") ? 2 : 0)))
      continue;
    require_known_settings(own, {"bits group_size desc_act", "sym mse damp_percent"});
    settings.update(own);
    break;
  }
  return settings;
}

}  // namespace

Found read_gptq(const Parts& parts, const Json& config) {
  if (!parts.levels_are("qweight", {"I32"})) return {};
  // The first version stores each zero point less 1.
  constexpr auto versions = std::to_array<Choice<unsigned>>({{"gptq", 1}, {"gptq_v2", 0}});
  const auto version =
      field(config, "checkpoint_format", field<std::string>(config, "format", "gptq"));
  const unsigned missing = require_named(versions, version, "GPTQ's format").value;
  const Json settings = settings_of_module(config, parts);
  const auto bits = field<size_t>(settings, "bits");
  if (bits < 2 || bits == 5 || bits == 6 || bits == 7 || bits > 8)
    throw Error("GPTQ with {} bits is not supported", bits);

  const auto [words, outputs] = parts.matrix_size(parts.name);
  const size_t inputs = words * 32 / bits;
  const Fields levels(parts, parts.name, bits, Fields::Along::Columns, inputs, outputs);
  ScaledLevels matrix{.type = fmt::format("int{}", bits),
                      .bits = static_cast<int>(bits),
                      .levels = tabulated(outputs, inputs,
                                          [levels](size_t output, size_t input) {
                                            return levels.at(input, output);
                                          }),
                      .packed_bits = bits};
  const size_t groups = read_scales_by_group(parts, matrix, group_size_in(settings, inputs));
  const Fields zeros(parts, parts.module + "qzeros", bits, Fields::Along::Rows, groups, outputs);
  matrix.zero_points = tabulated(outputs, groups, [=](size_t output, size_t group) {
    // The ones were taken from whole words, so a zero point of 0 borrowed from the next.
    const size_t in_a_word = 32 % bits == 0 ? 32 / bits : 1;
    unsigned sum = 0;
    for (size_t one = output - output % in_a_word; one <= output; ++one)
      sum = (sum >> bits) + zeros.at(group, one) + missing;
    return sum % (1U << bits);
  });

  const std::string order = parts.module + "g_idx";
  if (!parts.has(order) && !field(settings, "desc_act", false)) return parts.finish(matrix);
  matrix.group_of_column = parts.groups_of_columns(order, matrix);
  return parts.finish(matrix);
}

Found read_awq(const Parts& parts, const Json& config) {
  if (!parts.levels_are("qweight", {"I32"})) return {};
  std::string version = field(config, "version", field<std::string>(config, "format", "gemm"));
  std::ranges::transform(version, version.begin(), [](unsigned char c) { return std::tolower(c); });
  const auto bits = field(config, "bits", field<size_t>(config, "w_bit", 4));
  if (version != "gemm" || bits != 4)
    throw Error("AWQ's version '{}' with {} bits is not supported (supported: gemm with 4)",
                version, bits);

  // A word holds outputs 0, 2, 4, 6, 1, 3, 5, 7.
  const auto by_output = [&](const std::string& tensor, size_t rows, size_t outputs) {
    const Fields fields(parts, tensor, bits, Fields::Along::Rows, rows, outputs);
    return tabulated(outputs, rows, [fields](size_t output, size_t row) {
      return fields.at(row, output / 8 * 8 + output % 8 / 2 + output % 2 * 4);
    });
  };
  const auto [inputs, words] = parts.matrix_size(parts.name);
  ScaledLevels matrix{.type = "int4",
                      .bits = 4,
                      .levels = by_output(parts.name, inputs, 8 * words),
                      .packed_bits = bits,
                      .packs_outputs = true};
  const char* key = has_field(config, "q_group_size") ? "q_group_size" : "group_size";
  const size_t groups = read_scales_by_group(parts, matrix, group_size_in(config, inputs, key));
  matrix.zero_points = by_output(parts.module + "qzeros", groups, 8 * words);
  return parts.finish(matrix);
}

}  // namespace lockstep::reference::formats
