#include "harness/conversion/weights.hpp"

#include "base/error.hpp"
#include "harness/trace/identity.hpp"

namespace lockstep {
namespace {

using reference::CodedWeight;

CodedWeight stored_values(const ModelTensor& tensor) {
  return concerning(fmt::format("model '{}'", tensor.model.files.path.string()),
                    [&] { return tensor.model.bind(tensor.spec); });
}

// As it is meant, if its file has Q and K in this order.
CodedWeight canonical(const CodedWeight& stored, const ModelTensor& tensor, QkOrder order) {
  const TensorSpec& spec = tensor.spec;
  if (spec.shape.size() == 2 && (order == QkOrder::Halves || !spec.follows_qk_order()))
    return stored;
  return reference::computed(
      stored.rows, stored.cols, [=, &config = tensor.model.files.config](RowRange rows) {
        Matrix values(rows, stored.cols);
        for (size_t row = rows.begin; row < rows.end; ++row)
          std::ranges::copy(canonical_row(stored, spec, config, order, row), values[row].begin());
        return values;
      });
}

CodedWeight canonical(const ModelTensor& tensor) {
  return canonical(stored_values(tensor), tensor, tensor.model.files.qk_order());
}

QkOrder other_than(QkOrder order) {
  return order == QkOrder::Halves ? QkOrder::Interleaved : QkOrder::Halves;
}

// Whether B's buffer starts as A's matrix would, column by column, with its rows in either order.
bool is_transposed(const ModelTensor& source, const CodedWeight& b) {
  if (source.spec.shape.size() != 2) return false;
  const ValuePair pair(canonical(source), b, stored_values(source), b);
  const size_t rows = pair.a.rows;
  const size_t b_rows = std::min(b.rows, (8 * rows + b.cols - 1) / b.cols);
  const std::vector<double> stored = b.decode({0, b_rows}).values;
  for (const QkOrder order : {QkOrder::Halves, QkOrder::Interleaved}) {
    std::vector<double> columns(stored.size());
    for (size_t row = 0; row < rows; ++row) {
      const std::vector<double> values = pair.a.row(row);
      const size_t first = stored_index(source.spec, source.model.files.config, order, row);
      for (size_t at = first; at < columns.size(); at += rows) columns[at] = values[at / rows];
    }
    WeightFit fit;
    fit.add(columns, pair.a_type, stored, pair.b_type);
    if (fit.agrees()) return true;
  }
  return false;
}

std::optional<Reason> find_reason(const ModelTensor& a, const ModelTensor& b,
                                  const ValuePair& pair) {
  const QkOrder order = b.model.files.qk_order();
  if (b.spec.follows_qk_order() &&
      pair.sample_agrees(pair.a, canonical(stored_values(b), b, other_than(order)))) {
    return Reason{order == a.model.files.qk_order() ? "permuted" : "not permuted",
                  fmt::format("each head's rows are in {} order, and B needs {}",
                              name_of(other_than(order)), name_of(order))};
  }
  for (const double offset : {1.0, -1.0}) {
    const CodedWeight shifted =
        transformed(pair.a, [offset](double value) { return value + offset; });
    if (b.spec.is_gain() && pair.sample_agrees(shifted, pair.b)) {
      return Reason{"gain offset",
                    fmt::format("every gain is {} by 1", offset > 0 ? "too large" : "too small")};
    }
  }
  if (b.spec.stored_extent == b.spec.shape[0] && is_transposed(a, stored_values(b)))
    return Reason{"transposed", "B holds the matrix as [in, out]"};
  if (b.spec.id.role == Role::Output && !a.model.files.config.tied_output &&
      pair_of({a.model, tensor_specs(a.model.files.config).front()}, b).sample_agrees())
    return Reason{"tied", "B uses the embedding, and A has an output matrix of its own"};
  return std::nullopt;
}

// For a tensor that does not fit its own model's settings.
std::optional<Reason> find_misfit(const ModelTensor& a, const ModelTensor& b) {
  const reference::QuantisedTensor* quantised = b.model.find_quantised(b.spec);
  const StoredTensor* stored = b.model.files.find(b.spec);
  if (stored == nullptr && quantised == nullptr) return Reason{"missing", "B's settings need it"};
  const std::vector<size_t> needed = b.spec.stored_shape();
  const std::vector<size_t>& shape = quantised != nullptr ? quantised->shape : stored->shape;
  if (shape == needed || (quantised == nullptr && stored->type == nullptr)) return std::nullopt;
  const auto detail = fmt::format("its shape is [{}] where [{}] is needed", fmt::join(shape, ", "),
                                  fmt::join(needed, ", "));
  const bool swapped = needed.size() == 2 && shape == std::vector{needed[1], needed[0]};
  return Reason{
      swapped && is_transposed(a, quantised != nullptr ? quantised->values
                                                       : Weight{stored->type->type, needed[1],
                                                                needed[0], stored->data})
          ? "transposed"
          : "wrong shape",
      detail};
}

}  // namespace

ValuePair pair_of(const ModelTensor& source, const ModelTensor& conversion) {
  const double offset = std::max(source.model.files.config.storage.gain_offset,
                                 conversion.model.files.config.storage.gain_offset);
  return {canonical(source), canonical(conversion), stored_values(source),
          stored_values(conversion), source.spec.is_gain() ? offset : 0};
}

ValuePair::Result compare_tensor(const ModelTensor& source, const ModelTensor& conversion,
                                 const reference::Compute& compute,
                                 const std::function<void(ValuePair&)>& adjust) {
  if (const auto misfit = find_misfit(source, conversion)) return {0, misfit};
  ValuePair pair = pair_of(source, conversion);
  adjust(pair);
  return pair.compare(compute, [&] { return find_reason(source, conversion, pair); });
}

}  // namespace lockstep
