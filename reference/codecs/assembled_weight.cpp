#include "reference/codecs/assembled_weight.hpp"

#include <bit>

#include "engine/model/named.hpp"
#include "reference/tensor/extents.hpp"

namespace lockstep::reference {
namespace {

template <typename Stored>
double plain_at(const std::byte* data, size_t index) {
  return static_cast<double>(load_unaligned<Stored>(data + index * sizeof(Stored)));
}

double f16_at(const std::byte* data, size_t index) {
  return f16_value(load_unaligned<uint16_t>(data + 2 * index));
}

double bf16_at(const std::byte* data, size_t index) {
  return std::bit_cast<float>(uint32_t{load_unaligned<uint16_t>(data + 2 * index)} << 16);
}

struct ElementType {
  std::string_view name;
  size_t bytes;
  double (*value_at)(const std::byte*, size_t);
};

// Integers serve as tables of ids. Narrower ones are the levels of a quantised weight.
constexpr auto element_types = std::to_array<ElementType>({{"F32", 4, plain_at<float>},
                                                           {"F16", 2, f16_at},
                                                           {"BF16", 2, bf16_at},
                                                           {"F64", 8, plain_at<double>},
                                                           {"I64", 8, plain_at<int64_t>},
                                                           {"I32", 4, plain_at<int32_t>},
                                                           {"BOOL", 1, plain_at<uint8_t>}});

// Where a row's values are far apart and a column's lie together, it reads by column.
Matrix rows_of(const WeightView& view, size_t cols, RowRange rows) {
  Matrix values(rows, cols);
  const size_t rank = view.shape.size();
  const bool is_transposed = rank >= 2 && view.shape.back() == cols && view.strides[rank - 2] == 1;
  if (!is_transposed) {
    view.read(rows.begin * cols, values.values);
    return values;
  }
  std::vector<double> column;
  for (size_t row = rows.begin; row < rows.end; row += column.size()) {
    const size_t height = view.shape[rank - 2];
    column.resize(std::min(rows.end - row, height - row % height));
    const size_t first = view.offset + offset_of(row * cols, view.shape, view.strides);
    for (size_t i = 0; i < cols; ++i) {
      view.weight->read(first + i * view.strides.back(), 1, column);
      for (size_t j = 0; j < column.size(); ++j) values[row + j][i] = column[j];
    }
  }
  return values;
}

}  // namespace

WeightView::WeightView(std::shared_ptr<const AssembledWeight> of, size_t first,
                       std::vector<size_t> extents, std::vector<size_t> distances)
    : weight(std::move(of)),
      offset(first),
      shape(std::move(extents)),
      strides(std::move(distances)) {
  require_within(weight->size(), offset, shape, strides);
  if (shape.empty()) shape = strides = {1};
}

size_t WeightView::size() const { return count_of(shape); }

void WeightView::read(size_t first, std::span<double> out) const {
  while (!out.empty()) {
    const size_t count = std::min(out.size(), shape.back() - first % shape.back());
    weight->read(offset + offset_of(first, shape, strides), strides.back(), out.first(count));
    first += count;
    out = out.subspan(count);
  }
}

CodedWeight WeightView::as_matrix(size_t cols) const {
  if (cols == 0 || size() % cols != 0)
    throw Error("a weight of {} values has no rows of {}", size(), cols);
  const size_t rows = size() / cols;
  if (is_dense(shape, strides)) {
    if (const auto tensor = weight->as_tensor(offset, rows, cols)) return *tensor;
  }
  const auto codec = [view = *this, cols](std::span<const Weight>, RowRange wanted) {
    return rows_of(view, cols, wanted);
  };
  return {codec, {}, rows, cols};
}

AssembledWeight::AssembledWeight(const StoredTensor& tensor)
    : size_(count_of(tensor.shape)), tensor_(&tensor) {
  const ElementType& type = require_named(element_types, tensor.type_name, "its type");
  if (size_ > tensor.bytes_left / type.bytes) throw Error("it runs past the end of its file");
  value_at_ = type.value_at;
}

AssembledWeight::AssembledWeight(std::vector<WeightView> parts) : parts_(std::move(parts)) {
  constexpr size_t deepest = 32;  // reading recurses
  for (const WeightView& part : parts_) {
    starts_.push_back(size_);
    size_ += part.size();
    depth_ = std::max(depth_, part.weight->depth_ + 1);
    if (size_ > most_values || depth_ > deepest) throw Error("it is too large, or nested too deep");
  }
}

size_t AssembledWeight::part_at(size_t index) const {
  return static_cast<size_t>(std::ranges::upper_bound(starts_, index) - starts_.begin()) - 1;
}

void AssembledWeight::read(size_t first, size_t stride, std::span<double> out) const {
  if (tensor_ != nullptr) {
    if (const auto floats = stride == 1 ? as_tensor(first, 1, out.size()) : std::nullopt) {
      std::ranges::copy(dequantize(*floats, {0, 1}).values, out.begin());
      return;
    }
    for (size_t i = 0; i < out.size(); ++i) out[i] = value_at_(tensor_->data, first + i * stride);
    return;
  }
  while (!out.empty()) {
    const size_t part = part_at(first);
    const size_t within = first - starts_[part];
    const size_t count = stride == 1 ? std::min(out.size(), parts_[part].size() - within) : 1;
    parts_[part].read(within, out.first(count));
    first += count * stride;
    out = out.subspan(count);
  }
}

std::optional<Weight> AssembledWeight::as_tensor(size_t first, size_t rows, size_t cols) const {
  if (tensor_ == nullptr || tensor_->type == nullptr) return std::nullopt;
  const WeightType type = tensor_->type->type;
  return Weight{type, rows, cols, tensor_->data + bytes_for(type, first)};
}

}  // namespace lockstep::reference
