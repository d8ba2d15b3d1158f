#include <numeric>

#include "reference/formats/parts.hpp"
#include "reference/tensor/extents.hpp"

namespace lockstep::reference::formats {
namespace {

// LLM.int8(), which stores the largest size in each row.
QuantisedTensor read_eight_bits(const Parts& parts, const Json& config) {
  ScaledLevels matrix = parts.plain_levels();
  matrix.block_cols = matrix.levels.cols;
  matrix.scales = parts.by_block(parts.module + "SCB", matrix);
  matrix.factor = 1.0 / 127;
  if (const std::string layout = parts.module + "weight_format";
      parts.has(layout) && parts.list(layout).front() != 0)
    throw Error("tensor '{}' is in a GPU's own tiled layout, which is not supported", parts.name);
  Scheme inputs = parse_scheme("int8:token");
  const double threshold = field(config, "llm_int8_threshold", 6.0);
  inputs.outlier_size = threshold > 0 ? threshold : half_float.largest;
  return parts.finish(matrix, {inputs});
}

size_t block_size_in(const Json& state, const std::string& key) {
  const auto size = field<uint32_t>(state, key);
  if (size == 0) throw Error("'{}' must be above 0", key);
  return size;
}

// By block. With double quantisation these are themselves codes in blocks.
std::function<double(size_t)> largest_sizes(const Parts& parts, const Json& state, size_t blocks) {
  const std::string name = parts.name + ".absmax";
  parts.table(name, 1, blocks);
  const Elements stored(parts.take(name));
  if (!has_field(state, "nested_blocksize"))
    return [stored](size_t block) { return stored[block]; };
  if (parts.take(name).type_name != "U8") throw Error("tensor '{}' must hold bytes", name);
  const size_t size = block_size_in(state, "nested_blocksize");
  return [stored, size, offset = field<double>(state, "nested_offset"),
          values = parts.table(parts.name + ".nested_quant_map", 1, 256).row(0),
          scales = parts.table(parts.name + ".nested_absmax", 1, parts_of(blocks, size)).row(0)](
             size_t block) {
    return values[static_cast<size_t>(stored[block])] * scales[block / size] + offset;
  };
}

// NF4 and FP4. The matrix is one flat list in blocks, with the high nibble of a byte first. The
// file holds the 16 levels, and the other settings as JSON.
QuantisedTensor read_four_bits(const Parts& parts, const std::string& of_state) {
  const auto text = Elements(parts.take(of_state)).bytes();
  const Json state = concerning(fmt::format("tensor '{}'", of_state), [&] {
    return parse_json_object({reinterpret_cast<const char*>(text.data()), text.size()});
  });
  const auto shape = field<std::vector<size_t>>(state, "shape");
  const size_t count = count_of(shape);
  const auto nibbles = Elements(parts.take(parts.name)).bytes();
  if (shape.size() < 2 || nibbles.size() != parts_of(count, 2))
    throw Error("tensor '{}' does not hold a matrix of shape [{}]", parts.name,
                fmt::join(shape, ", "));
  const size_t cols = shape.back();
  const size_t size = block_size_in(state, "blocksize");

  // A block may run on into the next row.
  ScaledLevels matrix{.type = field<std::string>(state, "quant_type") == "nf4" ? "nf4" : "fp4",
                      .bits = 3,
                      .block_cols = std::gcd(cols, size),
                      .packed_bits = 4};
  matrix.levels = tabulated(
      count / cols, cols,
      [=, values = parts.table(parts.name + ".quant_map", 1, 16).row(0)](size_t row,
                                                                         size_t column) {
        const size_t index = row * cols + column;
        return values[static_cast<size_t>(nibbles[index / 2]) >> (index % 2 == 0 ? 4 : 0) & 15];
      });
  matrix.scales = tabulated(
      count / cols, cols / matrix.block_cols,
      [=, width = matrix.block_cols, size_of = largest_sizes(parts, state, parts_of(count, size))](
          size_t row, size_t group) { return size_of((row * cols + group * width) / size); });
  return {parts.name, shape, matrix.as_weight()};
}

}  // namespace

Found read_bitsandbytes(const Parts& parts, const Json& config) {
  if (parts.levels_are("weight", {"I8"})) return read_eight_bits(parts, config);
  const std::string state = parts.name + ".quant_state.bitsandbytes__";
  if (parts.has(state + "fp4")) return read_four_bits(parts, state + "fp4");
  if (parts.has(state + "nf4") || parts.levels_are("weight", {"U8"}))
    return read_four_bits(parts, state + "nf4");
  return {};
}

}  // namespace lockstep::reference::formats
