#include "harness/conversion/weights.hpp"

#include "engine/model/error.hpp"
#include "harness/conversion/fit.hpp"
#include "harness/trace/identity.hpp"
#include "reference/codecs/dequantize.hpp"

namespace lockstep {
namespace {

// Enough rows to try a reason on: more than one head.
constexpr size_t sample_rows = 512;

using Row = std::vector<double>;
using RowSource = std::function<Row(size_t)>;

struct Side {
  explicit Side(const ModelTensor& tensor) : Side(tensor, tensor.model.bind(tensor.spec)) {}
  Side(const ModelTensor& tensor, Weight view)
      : model(tensor.model), spec(tensor.spec), weight(view) {}

  RowSource rows_in(QkOrder order) const {
    return
        [this, order](size_t row) { return canonical_row(weight, spec, model.config, order, row); };
  }
  RowSource rows() const { return rows_in(model.qk_order()); }

  const ModelFiles& model;
  const TensorSpec& spec;
  Weight weight;
};

QkOrder other_than(QkOrder order) {
  return order == QkOrder::Halves ? QkOrder::Interleaved : QkOrder::Halves;
}

bool sample_agrees(const Side& a, const RowSource& a_rows, const Side& b, const RowSource& b_rows) {
  WeightFit fit(a.spec.is_gain() ? 1 : 0);
  for (size_t row = 0; row < std::min({sample_rows, a.weight.rows, b.weight.rows}); ++row) {
    fit.add(a_rows(row), a.weight.type, b_rows(row), b.weight.type);
  }
  return fit.agrees();
}

// Whether B's buffer starts as A's matrix would, column by column, with its rows in either order.
bool is_transposed(const Side& a, const Weight& b) {
  if (a.spec.shape.size() != 2) return false;
  const size_t rows = a.weight.rows;
  const size_t b_rows = std::min(b.rows, (8 * rows + b.cols - 1) / b.cols);
  const Row stored = reference::dequantize(b, {0, b_rows}).values;
  for (const QkOrder order : {QkOrder::Halves, QkOrder::Interleaved}) {
    Row columns(stored.size());
    for (size_t row = 0; row < rows; ++row) {
      const Row values = a.rows()(row);
      const size_t first = stored_index(a.spec, a.model.config, order, row);
      for (size_t at = first; at < columns.size(); at += rows) columns[at] = values[at / rows];
    }
    WeightFit fit;
    fit.add(columns, a.weight.type, stored, b.type);
    if (fit.agrees()) return true;
  }
  return false;
}

struct Reason {
  std::string name;
  std::string detail;
};

std::optional<Reason> find_reason(const Side& a, const Side& b, const WeightFit& fit) {
  const QkOrder order = b.model.qk_order();
  if (b.spec.follows_qk_order() && sample_agrees(a, a.rows(), b, b.rows_in(other_than(order)))) {
    return Reason{order == a.model.qk_order() ? "permuted" : "not permuted",
                  fmt::format("each head's rows are in {} order, and B needs {}",
                              name_of(other_than(order)), name_of(order))};
  }
  for (const double offset : {1.0, -1.0}) {
    const auto shifted = [&](size_t row) {
      Row values = a.rows()(row);
      for (double& value : values) value += offset;
      return values;
    };
    if (b.spec.is_gain() && sample_agrees(a, shifted, b, b.rows())) {
      return Reason{"gain offset",
                    fmt::format("every gain is {} by 1", offset > 0 ? "too large" : "too small")};
    }
  }
  if (b.spec.stored_extent == b.spec.shape[0] && is_transposed(a, b.weight)) {
    return Reason{"transposed", "B holds the matrix as [in, out]"};
  }
  if (b.spec.id.role == Role::Output && !a.model.config.tied_output) {
    const TensorSpec table = tensor_specs(a.model.config).front();
    const Side embedding({a.model, table});
    if (sample_agrees(embedding, embedding.rows(), b, b.rows())) {
      return Reason{"tied", "B uses the embedding, and A has an output matrix of its own"};
    }
  }
  const auto scaled = [&](size_t row) {
    Row values = a.rows()(row);
    for (double& value : values) value *= fit.slope();
    return values;
  };
  if (fit.is_scaled() && sample_agrees(a, scaled, b, b.rows())) {
    return Reason{"scaled", fmt::format("B is {:.4g} times A", fit.slope())};
  }
  return std::nullopt;
}

// For a tensor that does not fit its own model's settings.
std::optional<Reason> find_misfit(const Side& a, const ModelTensor& b) {
  const StoredTensor* stored = b.model.find(b.spec);
  if (stored == nullptr) return Reason{"missing", "B's settings need it"};
  const std::vector<size_t> needed = b.spec.stored_shape();
  if (stored->type == nullptr || stored->shape == needed) return std::nullopt;
  const auto detail = fmt::format("its shape is [{}] where [{}] is needed",
                                  fmt::join(stored->shape, ", "), fmt::join(needed, ", "));
  const bool swapped = needed.size() == 2 && stored->shape == std::vector{needed[1], needed[0]};
  return Reason{
      swapped && is_transposed(a, {stored->type->type, needed[1], needed[0], stored->data})
          ? "transposed"
          : "wrong shape",
      detail};
}

}  // namespace

TensorComparison compare_tensor(const ModelTensor& source, const ModelTensor& conversion,
                                const reference::Compute& compute) {
  const std::string& name = conversion.spec.name(conversion.model.format);
  const auto differs = [&](const Reason& reason) {
    return TensorComparison{0, {{"tensor", name, reason.name, reason.detail}}};
  };
  const Side a(source);
  if (const auto misfit = find_misfit(a, conversion)) return differs(*misfit);
  const Side b = concerning(fmt::format("model '{}'", conversion.model.path.string()),
                            [&] { return Side(conversion); });

  const double offset =
      std::max(a.model.config.storage.gain_offset, b.model.config.storage.gain_offset);
  std::vector<WeightFit> rows(std::min(a.weight.rows, b.weight.rows),
                              WeightFit(a.spec.is_gain() ? offset : 0));
  compute.for_each({0, rows.size()}, [&](size_t row) {
    rows[row].add(a.rows()(row), a.weight.type, b.rows()(row), b.weight.type);
  });
  WeightFit whole;
  double worst_row = 0;
  std::vector<size_t> wrong_rows;
  for (size_t row = 0; row < rows.size(); ++row) {
    whole.add(rows[row]);
    worst_row = std::max(worst_row, rows[row].ratio());
    if (!(rows[row].ratio() <= WeightFit::row_limit)) wrong_rows.push_back(row);
  }
  if (whole.agrees() && wrong_rows.empty() && !whole.is_scaled()) {
    return {std::max(whole.ratio(), worst_row / WeightFit::row_limit), {}};
  }
  if (const auto reason = find_reason(a, b, whole)) return differs(*reason);

  std::string detail =
      std::isfinite(whole.ratio())
          ? fmt::format("off by {:.2g} of its size, {:.3g} times what {} to {} allows",
                        whole.relative_error(), whole.ratio(), info(a.weight.type).name,
                        info(b.weight.type).name)
          : "it holds values that are not finite, or that are not 0 where A's all are";
  if (!wrong_rows.empty() && rows.size() > 1) {
    detail += fmt::format("; {} of {} rows are far off, first row {}", wrong_rows.size(),
                          rows.size(), wrong_rows[0]);
  }
  return differs({"", detail});
}

}  // namespace lockstep
