#include "reference/codecs/scheme_rounding.hpp"

#include <numbers>

namespace lockstep::reference {
namespace {

// What an engine's f32 division, or its multiplying by a reciprocal, may be off by.
constexpr double quotient_error = 0x1p-21;

// Noise counts half of a tie. Where a scale makes ties of many values, half of them may go the
// other way by a whole step, which has this much more spread.
constexpr double weight_of_a_tie = std::numbers::sqrt2;

// As std::rint, which is a call on some CPUs. Beside so large a number an f64 has no fraction.
double nearest_whole(double value) { return value + 0x1.8p52 - 0x1.8p52; }

// The values that one block can take.
class BlockGrid {
  using Narrow = Scheme::Narrow;
  using Rule = Scheme::Rule;

 public:
  // `nudge` is a factor near 1 that stands for an engine's last rounding errors.
  BlockGrid(const Scheme& scheme, ValueRange block, ValueRange tensor, const double* fixed_scale,
            double nudge)
      : scheme_(scheme), floats_(scheme.float_type()), nudge_(nudge) {
    lowest_ = -(1 << (scheme.bits - (scheme.rule == Rule::OneBitLess ? 2 : 1)));
    highest_ = floats_ != nullptr ? floats_->largest : -lowest_ - 1;
    if (scheme.scale_type == Scheme::ScaleType::E4M3) {
      double common = fixed_scale != nullptr ? *fixed_scale : 1;
      if (fixed_scale == nullptr && scheme.rule != Rule::Usual)
        common = tensor.size() / highest_ / e4m3.largest;
      scale_ = common * e4m3.nearest_or_largest(fitted_scale(block) / common * nudge);
    } else if (fixed_scale != nullptr) {
      scale_ = narrowed(*fixed_scale);
      zero_point_ = scheme.fixed_zero_point;
    } else {
      scale_ = fitted_scale(block);
      if (scheme.levels == Scheme::Levels::Unsigned) place_zero(block.low);
    }
    stored_scale_ = scheme.narrow == Narrow::StoredScale ? half_float.nearest(scale_) : scale_;
    // Dividing by a power of two is exact in every engine, and floats round their ties to even.
    if (floats_ != nullptr && scale_ == power_of_two_in(scale_)) nudge_ = 1;
  }

  void round(std::span<const double> values, std::span<double> out) const {
    if (!(std::abs(scale_) > 0)) {
      std::ranges::transform(values, out.begin(), [](double value) { return value * 0; });
    } else if (scheme_.narrow == Narrow::ScaleAndQuotient) {
      round_with<true>(values, out,
                       [type = *scheme_.narrow_type](double steps) { return type.nearest(steps); });
    } else {
      round_with<false>(values, out, [](double steps) { return steps; });
    }
  }

  double step_at(double value) const {
    if (!(scale_ > 0)) return 2 * std::abs(value);  // it is lost whole
    const double step = scale_ * (floats_ != nullptr ? floats_->spacing_at(value / scale_) : 1);
    // A static scale may clip it.
    return std::max(step,
                    std::abs(value / scale_ + zero_point_) * scale_ - (highest_ + 1) * scale_);
  }

 private:
  // The members are copied, so that the loops can be vectorised.
  template <bool StaysInFloats, typename Narrowed>
  void round_with(std::span<const double> values, std::span<double> out, Narrowed narrow) const {
    const double per_step = 1 / (scale_ * nudge_);
    const double scale = stored_scale_;
    if (floats_ != nullptr) {
      const SmallFloat type = *floats_;
      for (size_t i = 0; i < values.size(); ++i)
        out[i] = type.nearest_or_largest(narrow(values[i] * per_step)) * scale;
      return;
    }
    const double zero = zero_point_;
    const double offset = offset_;
    const double lowest = lowest_;
    // PyTorch aims at seven bits, and does not clip to them.
    const double highest = highest_ + (scheme_.rule == Rule::OneBitLess ? 1 : 0);
    // Adding a zero point in f32 rounds even a small quotient as coarsely as a large one.
    const double shift = scheme_.levels == Scheme::Levels::Unsigned ? (nudge_ - 1) * lowest / 4 : 0;
    for (size_t i = 0; i < values.size(); ++i) {
      const double steps =
          narrow((values[i] - offset) * per_step + std::copysign(1.0, values[i] - offset) * shift);
      // Integer kernels add the zero point after they round.
      const double level =
          StaysInFloats ? nearest_whole(narrow(steps + zero)) : nearest_whole(steps) + zero;
      out[i] = (std::clamp(level, lowest, highest) - zero) * scale + offset;
    }
  }

  double narrowed(double value) const {
    const bool is_narrow =
        scheme_.narrow == Narrow::Scale || scheme_.narrow == Narrow::ScaleAndQuotient;
    return is_narrow ? scheme_.narrow_type->nearest(value) : value;
  }
  double quotient(double value) const {
    return scheme_.narrow == Narrow::ScaleAndQuotient ? scheme_.narrow_type->nearest(value) : value;
  }

  double fitted_scale(ValueRange block) const {
    const double size = std::min(block.size(), scheme_.largest_size);
    if (scheme_.levels == Scheme::Levels::Unsigned)
      return narrowed(narrowed(block.high - block.low) / (highest_ - lowest_) * nudge_);
    switch (scheme_.rule) {
      case Rule::HalfRange: return narrowed(size / (highest_ + 0.5) * nudge_);
      case Rule::SignedExtreme: return (size == block.high ? block.high : block.low) / lowest_;
      case Rule::PowerUp: return 2 * power_of_two_in(std::nextafter(size / highest_, 0));
      case Rule::PowerDown: return power_of_two_in(size) / power_of_two_in(highest_);
      case Rule::PowerNearest:
        return power_of_two_in(size + power_of_two_in(size) / 4) / power_of_two_in(highest_);
      case Rule::PowerOfLog:
        return power_of_two_in(size * std::numbers::sqrt2) / power_of_two_in(highest_);
      default: return narrowed(size / highest_ * nudge_);
    }
  }

  void place_zero(double least) {
    zero_point_ = lowest_;
    if (scheme_.rule == Rule::Offset) {
      offset_ = least;
    } else if (scale_ > 0) {
      zero_point_ =
          std::clamp(std::rint(quotient(lowest_ - quotient(least / scale_))), lowest_, highest_);
    }
  }

  const Scheme& scheme_;
  const SmallFloat* floats_;
  double nudge_;
  double lowest_ = 0;
  double highest_ = 0;
  double scale_ = 1;
  double stored_scale_ = 1;
  double zero_point_ = 0;
  double offset_ = 0;
};

// Rounds `values`, or measures their ties, or both.
class Rounder {
 public:
  Rounder(const Scheme& scheme, Matrix& values, Matrix* ties)
      : scheme_(scheme), values_(values), ties_(ties) {}

  ValueRange range_of(RowRange rows, RowRange columns) const {
    ValueRange range;
    for (size_t row = rows.begin; row < rows.end; ++row) {
      for (const double value : values_[row].subspan(columns.begin, columns.size())) {
        if (std::abs(value) < scheme_.outlier_size) range.add(value);
      }
    }
    return range;
  }

  // The rows start at a block's first, and `tensor` may reach past them.
  void round(RowRange rows, ValueRange tensor) {
    const std::vector<double>& fixed = scheme_.fixed_scales;
    const size_t cols = values_.cols;
    const size_t width =
        fixed.size() > 1 ? parts_of(cols, fixed.size()) : std::min(scheme_.block_cols, cols);
    const size_t height = std::min(scheme_.block_rows, rows.size());
    const bool is_one_block = scheme_.block_rows == Scheme::all && width == cols;
    for (size_t row = rows.begin; row < rows.end; row += height) {
      for (size_t column = 0; column < cols; column += width) {
        const RowRange down{row, std::min(row + height, rows.end)};
        const RowRange across{column, std::min(column + width, cols)};
        const ValueRange block = is_one_block ? tensor : range_of(down, across);
        const double* scale = fixed.empty() ? nullptr : &fixed[column / width % fixed.size()];
        round_block(down, across,
                    [&](double nudge) { return BlockGrid(scheme_, block, tensor, scale, nudge); });
      }
    }
  }

 private:
  template <typename GridFor>
  void round_block(RowRange rows, RowRange columns, const GridFor& grid_for) {
    const BlockGrid grid = grid_for(1);
    const bool is_known = scheme_.rule != Scheme::Rule::Unknown;
    for (size_t row = rows.begin; row < rows.end; ++row) {
      const auto own = values_[row].subspan(columns.begin, columns.size());
      if (ties_ != nullptr) {
        const auto ties = (*ties_)[row].subspan(columns.begin, columns.size());
        if (is_known) {
          other_.resize(own.size());
          grid_for(1 - quotient_error).round(own, ties);
          grid_for(1 + quotient_error).round(own, other_);
          for (size_t i = 0; i < own.size(); ++i)
            ties[i] = weight_of_a_tie * std::abs(ties[i] - other_[i]);
        } else {
          std::ranges::transform(own, ties.begin(),
                                 [&](double value) { return grid.step_at(value); });
        }
      }
      if (is_known) grid.round(own, own);
    }
  }

  const Scheme& scheme_;
  Matrix& values_;
  Matrix* ties_;
  std::vector<double> other_;  // a block's row, rounded the other way
};

// LLM.int8() takes its input in f16, and multiplies the columns that hold an outlier as they are.
void round_but_for_outliers(const Scheme& scheme, RowRange rows, Matrix& values, Matrix& ties) {
  const Matrix given = values.slice(rows);
  std::vector<bool> has_outlier(values.cols);
  for (size_t row = rows.begin; row < rows.end; ++row) {
    for (size_t i = 0; i < values.cols; ++i) {
      values[row][i] = half_float.nearest(values[row][i]);
      if (std::abs(values[row][i]) >= scheme.outlier_size) has_outlier[i] = true;
    }
  }
  Rounder(scheme, values, &ties).round(rows, {});
  for (size_t row = rows.begin; row < rows.end; ++row) {
    for (size_t i = 0; i < values.cols; ++i) {
      if (!has_outlier[i]) continue;
      values[row][i] = given[row][i];
      ties[row][i] = 0;
    }
  }
}

}  // namespace

void round_by(const Scheme& scheme, RowRange rows, Matrix& values, Matrix& ties) {
  if (std::isfinite(scheme.outlier_size)) return round_but_for_outliers(scheme, rows, values, ties);
  Rounder rounder(scheme, values, &ties);
  rounder.round(rows,
                scheme.joins_rows() ? rounder.range_of(rows, {0, values.cols}) : ValueRange());
}

CodedWeight rounded_by(const Scheme& scheme, const CodedWeight& weight) {
  const auto part_of_result = [&](bool gives_ties) {
    const auto decode = [scheme, source = weight.whole(), gives_ties](RowRange wanted) {
      const size_t height = scheme.block_rows == Scheme::all ? 1 : scheme.block_rows;
      const RowRange rows{wanted.begin / height * height,
                          std::min(rounded_up(wanted.end, height), source.rows)};
      Matrix values = source.decode(rows);
      ValueRange tensor = scheme.joins_rows() ? source.range() : ValueRange();
      if (scheme.narrow_type != nullptr) {
        const SmallFloat type = *scheme.narrow_type;
        for (double& value : values.values) value = type.nearest(value);
        tensor = {type.nearest(tensor.low), type.nearest(tensor.high)};
      }
      Matrix ties = gives_ties ? Matrix(rows, source.cols) : Matrix();
      Rounder(scheme, values, gives_ties ? &ties : nullptr).round(rows, tensor);
      Matrix& result = gives_ties ? ties : values;
      return rows == wanted ? std::move(result) : result.slice(wanted);
    };
    return computed(weight.whole().rows, weight.cols, decode);
  };
  CodedWeight rounded = part_of_result(false);
  rounded.makeup = weight.makeup;
  rounded.makeup.ties = std::make_shared<CodedWeight>(part_of_result(true));
  return rounded.part(weight.place());
}

}  // namespace lockstep::reference
