#include "harness/conversion/smoothing.hpp"

#include "base/error.hpp"
#include "reference/ops/call.hpp"

namespace lockstep {
namespace {

using reference::CodedWeight;

// From A to B, for each value of a gain or each row of a matrix.
std::vector<double> factors_of_outputs(const ValuePair& pair, bool is_gain) {
  std::vector<double> factors;
  const auto add = [&](double factor) { factors.push_back(std::isnormal(factor) ? factor : 1); };
  for (size_t row = 0; row < pair.a.rows; ++row) {
    const std::vector<double> a = pair.a.row(row);
    const std::vector<double> b = pair.b.row(row);
    for (size_t i = 0; is_gain && i < a.size(); ++i) add(b[i] / a[i]);
    if (!is_gain) add(reference::dot(a, b) / reference::dot(a, a));
  }
  return factors;
}

// Sums over one column of A and of B.
struct Column {
  double aa = 0;
  double ab = 0;

  // But for a constant, the squared error if B is taken for `factor` times A.
  double error_with(double factor) const { return factor * (factor * aa - 2 * ab); }
};

std::vector<Column> columns_of(const ValuePair& pair) {
  std::vector<Column> columns(pair.a.cols);
  pair.a.for_each_tile([&](const Matrix& a) {
    const Matrix b = pair.b.decode(a.rows);
    for (size_t i = 0; i < a.values.size(); ++i) {
      columns[i % a.cols].aa += a.values[i] * a.values[i];
      columns[i % a.cols].ab += a.values[i] * b.values[i];
    }
  });
  return columns;
}

}  // namespace

Smoothing::Smoothing(const reference::FamilyWeights& source,
                     const reference::FamilyWeights& conversion)
    : source_(source), conversion_(conversion) {
  if (conversion.files.quantisation.empty()) return;
  for (const TensorSpec& spec : tensor_specs(source.files.config))
    source_specs_.emplace(spec.id, spec);
  for (const TensorSpec& spec : tensor_specs(conversion.files.config))
    conversion_specs_.emplace(spec.id, spec);
  using enum Role;
  for (int layer = 0; layer < static_cast<int>(source.files.config.layers); ++layer) {
    find({AttnNorm, layer}, {Q, K, V});
    find({V, layer}, {O});
    find({FfnNorm, layer}, {Gate, Up});
    find({Up, layer}, {Down});
  }
}

std::optional<ValuePair> Smoothing::pair_at(TensorId id) const {
  const auto theirs = conversion_specs_.find(id);
  if (theirs == conversion_specs_.end() || theirs->second.shape != source_specs_.at(id).shape)
    return std::nullopt;
  try {
    ValuePair pair = pair_of({source_, source_specs_.at(id)}, {conversion_, theirs->second});
    apply(id, pair);
    return pair;
  } catch (const Error&) {
    return std::nullopt;  // comparing that tensor says what is wrong with it
  }
}

// Factors count only if they cancel, so the first reader's columns must have their reciprocals.
void Smoothing::find(TensorId maker, const std::vector<Role>& readers) {
  const auto made = pair_at(maker);
  const auto reader = pair_at({readers.front(), maker.layer});
  if (!made || !reader || !made->compare({}).difference) return;
  const bool is_gain = source_specs_.at(maker).is_gain();
  std::vector<double> factors = factors_of_outputs(*made, is_gain);
  const std::vector<Column> columns = columns_of(*reader);
  // Several heads may read one head's values.
  const ModelConfig& config = source_.files.config;
  const auto factor_of = [&, sharing = columns.size() / factors.size()](size_t column) -> double& {
    return factors[column / config.head_dim / sharing * config.head_dim + column % config.head_dim];
  };

  constexpr double most_lost_by_clipping = 0.25;  // of a column's size
  double gain_in_fit = 0;
  size_t cancelling = 0;
  for (size_t i = 0; i < columns.size(); ++i) {
    gain_in_fit += columns[i].error_with(1) - columns[i].error_with(1 / factor_of(i));
    const double own = columns[i].ab / columns[i].aa;
    if (!std::isnormal(own) || std::abs(own * factor_of(i) - 1) < most_lost_by_clipping) {
      ++cancelling;
    } else {
      factor_of(i) = 1 / own;  // so that the maker differs there
    }
  }
  if (!(gain_in_fit > 0) || 2 * cancelling <= columns.size()) return;

  ++count_;
  (is_gain ? factors_[maker].of_columns : factors_[maker].of_rows) = factors;
  factors_[{maker.role, maker.layer, true}].of_columns = factors;
  std::vector<double> reciprocals(columns.size());
  for (size_t i = 0; i < columns.size(); ++i) reciprocals[i] = 1 / factor_of(i);
  for (const Role role : readers) factors_[{role, maker.layer}].of_columns = reciprocals;
}

void Smoothing::apply(TensorId id, ValuePair& pair) const {
  const auto found = factors_.find(id);
  if (found == factors_.end()) return;
  const CodedWeight plain = pair.a;
  pair.a = reference::computed(plain.rows, plain.cols, [plain, own = found->second](RowRange rows) {
    Matrix values = plain.decode(rows);
    for (size_t row = rows.begin; row < rows.end; ++row) {
      for (size_t i = 0; i < values.cols; ++i)
        values[row][i] *= (own.of_rows.empty() ? 1 : own.of_rows[row]) *
                          (own.of_columns.empty() ? 1 : own.of_columns[i]);
    }
    return values;
  });
  if (pair.b_type.largest > 0) pair.b_type.largest = pair.a.range().size();
  // A bias has its matrix's factors, which are known only as well as that is stored.
  if (id.bias) pair.b_type.bits = std::min(pair.b_type.bits, 5);
}

}  // namespace lockstep
