#include "reference/formats/parts.hpp"

#include "model/tokenizer/unicode.hpp"
#include "reference/tensor/extents.hpp"

namespace lockstep::reference::formats {
namespace {

Elements elements_of(const std::string& name, const StoredTensor& tensor) {
  return concerning(fmt::format("tensor '{}'", name), [&] { return Elements(tensor); });
}

Elements finite_elements_of(const std::string& name, const StoredTensor& tensor) {
  const Elements values = elements_of(name, tensor);
  for (size_t i = 0; i < values.size(); ++i) {
    if (!std::isfinite(values[i]))
      throw Error("tensor '{}' holds {} at index {}, and must be finite", name, values[i], i);
  }
  return values;
}

}  // namespace

Parts::Parts(const TensorStore& store, std::string levels, std::set<std::string>& used)
    : name(std::move(levels)),
      module(name.substr(0, name.rfind('.') + 1)),
      store_(store),
      used_(used) {}

bool Parts::levels_are(std::string_view last_word,
                       std::initializer_list<std::string_view> types) const {
  return (last_word.empty() || name.substr(module.size()) == last_word) &&
         std::ranges::count(types, store_.tensors.at(name).type_name) > 0;
}

const StoredTensor& Parts::take(const std::string& tensor) const {
  if (!has(tensor)) throw Error("tensor '{}' is missing, which '{}' needs", tensor, name);
  used_.insert(tensor);
  return store_.tensors.at(tensor);
}

std::pair<size_t, size_t> Parts::matrix_size(const std::string& tensor) const {
  const StoredTensor& stored = take(tensor);
  if (stored.shape.size() < 2) throw Error("tensor '{}' is no matrix", tensor);
  return {elements_of(tensor, stored).size() / stored.shape.back(), stored.shape.back()};
}

std::vector<double> Parts::list(const std::string& tensor) const {
  const Elements stored = finite_elements_of(tensor, take(tensor));
  std::vector<double> values(stored.size());
  for (size_t i = 0; i < values.size(); ++i) values[i] = stored[i];
  return values;
}

double Parts::positive_number(const std::string& tensor) const {
  const std::vector<double> values = list(tensor);
  if (values.size() != 1 || values[0] <= 0)
    throw Error("tensor '{}' must be one number above 0", tensor);
  return values[0];
}

CodedWeight Parts::table(const std::string& tensor, size_t rows, size_t cols,
                         std::string_view as_type) const {
  StoredTensor stored = take(tensor);
  if (!as_type.empty() && stored.type_name == "U8") stored.type_name = as_type;
  const Elements values = finite_elements_of(tensor, stored);
  const bool is_transposed =
      rows > 1 && cols > 1 && stored.shape.size() > 1 && stored.shape.back() != cols;
  if (values.size() != rows * cols || is_transposed) {
    throw Error("tensor '{}' has shape [{}] where the groups of '{}' need [{}, {}]", tensor,
                fmt::join(stored.shape, ", "), name, rows, cols);
  }
  return tabulated(rows, cols, [values, cols](size_t row, size_t column) {
    return values[row * cols + column];
  });
}

ScaledLevels Parts::plain_levels() const {
  const StoredTensor& stored = take(name);
  const size_t rows = matrix_size(name).first;
  const size_t cols = stored.shape.back();
  ScaledLevels matrix{"int8"};
  if (stored.type_name == "F8_E4M3") matrix = {"fp8", 4, ScaledLevels::Spacing::Float};
  if (stored.type_name == "F8_E5M2") matrix = {"fp8_e5m2", 3, ScaledLevels::Spacing::Float};
  matrix.levels =
      tabulated(rows, cols, [values = Elements(stored), cols](size_t row, size_t column) {
        return values[row * cols + column];
      });
  matrix.matrix_rows = stored.shape[stored.shape.size() - 2];
  return matrix;
}

ScaledLevels Parts::packed_levels(size_t bits, std::optional<size_t> cols) const {
  if (bits == 0 || bits > 8) throw Error("levels of {} bits are not supported", bits);
  const size_t rows = matrix_size(name).first;
  const size_t count = cols.value_or(Elements(take(name)).bytes().size() / rows * 8 / bits);
  const Fields fields(*this, name, bits, Fields::Along::Rows, rows, count);
  return {.type = fmt::format("int{}", bits),
          .bits = static_cast<int>(bits),
          .levels = tabulated(
              rows, count, [fields](size_t row, size_t column) { return fields.at(row, column); }),
          .packed_bits = bits};
}

ScaledLevels Parts::fp4_levels() const {
  std::array<double, 16> values{};
  for (unsigned code = 0; code < values.size(); ++code) values[code] = e2m1.value_of(code);
  ScaledLevels matrix = packed_levels(4);
  matrix.levels = transformed(matrix.levels,
                              [values](double code) { return values[static_cast<size_t>(code)]; });
  matrix.type = "fp4";
  matrix.bits = info(WeightType::MXFP4).bits;
  return matrix;
}

CodedWeight Parts::by_block(const std::string& tensor, const ScaledLevels& matrix,
                            std::string_view as_type) const {
  return table(tensor, matrix.block_row_of(matrix.levels.rows - 1) + 1,
               parts_of(matrix.levels.cols, matrix.block_cols), as_type);
}

void Parts::scale_by_tensor_or_row(const std::string& tensor, ScaledLevels& matrix) const {
  const size_t height = matrix.matrix_rows > 0 ? matrix.matrix_rows : matrix.levels.rows;
  const bool is_by_tensor = elements_of(tensor, take(tensor)).size() == matrix.levels.rows / height;
  matrix.block_rows = is_by_tensor ? height : 1;
  matrix.block_cols = matrix.levels.cols;
  matrix.scales = by_block(tensor, matrix);
}

std::vector<size_t> Parts::groups_of_columns(const std::string& tensor,
                                             const ScaledLevels& matrix) const {
  std::vector<size_t> groups;
  bool is_in_order = true;
  for (const double group : list(tensor)) {
    if (group < 0 || group >= static_cast<double>(matrix.scales.cols))
      throw Error("tensor '{}' names group {}, and there are {}", tensor, group,
                  matrix.scales.cols);
    groups.push_back(static_cast<size_t>(group));
    is_in_order = is_in_order && groups.back() == (groups.size() - 1) / matrix.block_cols;
  }
  if (groups.size() != matrix.levels.cols)
    throw Error("tensor '{}' has {} values for {} inputs", tensor, groups.size(),
                matrix.levels.cols);
  return is_in_order ? std::vector<size_t>() : groups;
}

bool Parts::module_matches(const std::string& pattern) const {
  return !module.empty() && !Regex(fmt::format("^(?:{})", pattern))
                                 .matches(module.substr(0, module.size() - 1))
                                 .empty();
}

QuantisedTensor Parts::finish(const ScaledLevels& matrix, std::vector<Scheme> inputs,
                              std::string other_name) const {
  std::vector<size_t> shape = take(name).shape;
  shape.resize(shape.size() > 2 ? shape.size() - 2 : 0);
  shape.insert(shape.end(), {matrix.levels.rows / count_of(shape), matrix.levels.cols});
  return {other_name.empty() ? module + "weight" : std::move(other_name), shape, matrix.as_weight(),
          std::move(inputs)};
}

Fields::Fields(const Parts& parts, const std::string& tensor, size_t bits, Along along, size_t rows,
               size_t cols)
    : bits_(bits), along_(along) {
  const auto [stored_rows, stored_cols] = parts.matrix_size(tensor);
  const std::span<const std::byte> bytes = Elements(parts.take(tensor)).bytes();
  data_ = bytes.data();
  row_bytes_ = bytes.size() / stored_rows;
  const size_t word_bits = 8 * row_bytes_ / stored_cols;
  const bool is_sane =
      bits > 0 && bits <= 8 && rows > 0 && cols > 0 && rows < most_values && cols < most_values;
  const bool fits =
      along == Along::Rows
          ? stored_rows == rows && stored_cols == parts_of(cols * bits, word_bits)
          : word_bits == 32 && stored_rows == parts_of(rows * bits, 32) && stored_cols == cols;
  if (!is_sane || !fits) {
    throw Error("tensor '{}' has shape [{}], which does not hold {} by {} values of {} bits",
                tensor, fmt::join(parts.take(tensor).shape, ", "), rows, cols, bits);
  }
}

size_t group_size_in(const Json& settings, size_t cols, const std::string& key) {
  const auto size = field<int32_t>(settings, key);
  if (size < 1 && size != -1) throw Error("'{}' is {}; it must be above 0, or -1", key, size);
  return size == -1 ? cols : static_cast<size_t>(size);
}

}  // namespace lockstep::reference::formats
