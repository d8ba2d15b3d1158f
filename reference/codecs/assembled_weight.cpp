#include "reference/codecs/assembled_weight.hpp"

#include "reference/tensor/extents.hpp"

namespace lockstep::reference {
namespace {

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
  const bool is_together = is_dense(shape, strides);
  if (const auto own = is_together ? weight->rows_as_stored(offset, rows, cols) : std::nullopt)
    return *own;
  CodedWeight matrix = computed(
      rows, cols, [view = *this, cols](RowRange wanted) { return rows_of(view, cols, wanted); });
  matrix.makeup.tensor = weight->first_tensor();
  // GPT-2 stores its matrices as [in, out].
  matrix.makeup.is_that_tensor = weight->is_one_tensor() && size() == weight->size() &&
                                 strides == std::vector<size_t>{1, rows};
  return matrix;
}

AssembledWeight::AssembledWeight(std::string name, const StoredTensor& tensor)
    : name_(std::move(name)), tensor_(&tensor), elements_(tensor) {
  size_ = elements_->size();
  // Wide integers serve as tables of ids.
  const bool is_narrow = elements_->bytes().size() == size_ && tensor.type_name != "BOOL";
  if (is_narrow || tensor.type_name == "U32") {
    throw Error("its type {} is for quantised levels, but no quantization_config gives it a scale",
                tensor.type_name);
  }
}

AssembledWeight::AssembledWeight(std::string name, CodedWeight quantised)
    : size_(quantised.rows * quantised.cols),
      name_(std::move(name)),
      quantised_(std::move(quantised)) {}

AssembledWeight::AssembledWeight(std::vector<WeightView> parts) : parts_(std::move(parts)) {
  constexpr size_t deepest = 32;  // reading recurses
  for (const WeightView& part : parts_) {
    starts_.push_back(size_);
    size_ += part.size();
    if (name_.empty()) name_ = part.weight->name_;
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
    for (size_t i = 0; i < out.size(); ++i) out[i] = (*elements_)[first + i * stride];
    return;
  }
  if (!quantised_.empty()) return read_quantised(first, stride, out);
  while (!out.empty()) {
    const size_t part = part_at(first);
    const size_t within = first - starts_[part];
    const size_t count = stride == 1 ? std::min(out.size(), parts_[part].size() - within) : 1;
    parts_[part].read(within, out.first(count));
    first += count * stride;
    out = out.subspan(count);
  }
}

void AssembledWeight::read_quantised(size_t first, size_t stride, std::span<double> out) const {
  const size_t cols = quantised_.cols;
  for (size_t i = 0; i < out.size();) {
    const size_t row = (first + i * stride) / cols;
    const std::vector<double> values = quantised_.row(row);
    for (; i < out.size() && first + i * stride < (row + 1) * cols; ++i)
      out[i] = values[first + i * stride - row * cols];
  }
}

std::optional<CodedWeight> AssembledWeight::rows_as_stored(size_t first, size_t rows,
                                                           size_t cols) const {
  CodedWeight whole = quantised_;
  if (const auto floats = as_tensor(0, size_ / cols, cols)) whole = *floats;
  if (whole.empty() || whole.cols != cols || first % cols != 0) return std::nullopt;
  whole.makeup.tensor = name_;
  whole.makeup.is_that_tensor = true;
  return whole.part({first / cols, first / cols + rows});
}

std::optional<Weight> AssembledWeight::as_tensor(size_t first, size_t rows, size_t cols) const {
  if (tensor_ == nullptr || tensor_->type == nullptr) return std::nullopt;
  const WeightType type = tensor_->type->type;
  return Weight{type, rows, cols, tensor_->data + bytes_for(type, first)};
}

}  // namespace lockstep::reference
