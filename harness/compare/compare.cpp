#include "harness/compare/compare.hpp"

#include <cmath>

#include "base/dense_math.hpp"
#include "base/progress.hpp"
#include "harness/trace/identity.hpp"

namespace lockstep {
namespace {

using Values = std::span<const double>;

double mean_square(Values values) {
  double sum = 0;
  for (const double value : values) sum += value * value;
  return sum / static_cast<double>(values.size());
}

// A head's error against its own length or, if it is a quiet head, the row's.
Cell compare_by_drift(Values expected, Values actual, double row_mean_square,
                      const Limits& limits) {
  const std::vector<double> ones(expected.size(), 1.0);
  Cell cell = compare_elements(expected, actual, ones);
  cell.blind = false;
  cell.sensitivity = limits.relative;
  if (cell.ratio == 0 || cell.ratio == reports::infinite_ratio) return cell;
  std::vector<double> errors(expected.size());
  for (size_t i = 0; i < errors.size(); ++i) errors[i] = actual[i] - expected[i];
  cell.limit = limits.relative * std::sqrt(std::max(mean_square(expected), row_mean_square));
  cell.ratio = error_ratio(0, std::sqrt(mean_square(errors)), cell.limit);
  return cell;
}

struct RowPair {
  size_t row;
  RowShape shape;
  Values expected;
  Values actual;
  Values golden_limits;
};

void add_by_drift(Tally& tally, const RowPair& pair, const Limits& limits) {
  const double row_mean_square = mean_square(pair.expected);
  const size_t width = pair.shape.width;
  std::vector<Cell> cells;
  for (size_t start = 0; start < pair.expected.size(); start += width) {
    cells.push_back(compare_by_drift(pair.expected.subspan(start, width),
                                     pair.actual.subspan(start, width), row_mean_square, limits));
  }
  tally.add_row(pair.row, cells);
}

// The limit is on the whole row. Heads fail by their share of its error, the worst of them first.
void add_by_golden(Tally& tally, const RowPair& pair, const Limits& limits) {
  double limit = 0;
  for (size_t i = 0; i < limits.weights.size(); ++i) {
    if (limits.weights[i] > 0) limit = std::hypot(limit, limits.weights[i] * pair.golden_limits[i]);
  }
  const size_t width = pair.shape.width;
  const std::vector<double> ones(width, 1.0);
  std::vector<Cell> cells;
  double squares = 0;
  for (size_t start = 0; start < pair.expected.size(); start += width) {
    cells.push_back(compare_elements(pair.expected.subspan(start, width),
                                     pair.actual.subspan(start, width), ones));
    squares += cells.back().squares;
  }
  const double worst = std::ranges::max(cells, {}, &Cell::squares).squares;
  const double ratio = error_ratio(0, std::sqrt(squares), limit);
  const double length =
      std::sqrt(mean_square(pair.expected) * static_cast<double>(pair.expected.size()));
  for (Cell& cell : cells) {
    if (std::isfinite(worst) && worst > 0) cell.ratio = ratio * std::sqrt(cell.squares / worst);
    if (!std::isfinite(worst) && std::isfinite(cell.squares)) cell.ratio = 0;
    cell.limit = limit;
    cell.blind = length > 0 && !(limit < length);
    cell.sensitivity = limit / length;
  }
  tally.add_row(pair.row, cells);
}

LOCKSTEP_FOR_EACH_CPU void fill_limits(Values expected, double absolute, double relative,
                                       double* out) {
  for (size_t i = 0; i < expected.size(); ++i) out[i] = absolute + relative * std::abs(expected[i]);
}

void add_by_tolerance(Tally& tally, const RowPair& pair, const Limits& limits) {
  const size_t size = pair.expected.size();
  const auto allowed = std::make_unique_for_overwrite<double[]>(size);
  fill_limits(pair.expected, limits.absolute, limits.relative, allowed.get());
  tally.add_row(tally.judge_row(pair.row, pair.expected, pair.actual, {allowed.get(), size}));
}

// Masked scores mean nothing, so both sides get zeros there.
void clear_masked(Matrix& scores, RowShape shape, const Timeline& timeline, size_t window) {
  for (size_t row = scores.rows.begin; row < scores.rows.end; ++row) {
    for (size_t i = 0; i < scores.cols; ++i) {
      const size_t key = i % shape.width;
      const size_t own = timeline.depth(row);
      if (key > own || (window > 0 && own - key >= window)) scores[row][i] = 0;
    }
  }
}

SiteJudgement compare_site(const TracePair& traces, Site site, const Limits& limits) {
  const std::vector<PairedRows> parts = traces.parts(site);
  if (parts.empty()) return not_recorded(site);
  const RowShape shape = traces.common_shape(site);
  const bool by_golden = limits.kind == Limits::Kind::Golden;
  const size_t window =
      site.name == sites::attn_scores ? window_in(traces.expected->info.config, site.layer) : 0;
  Tally tally(site, shape, traces.actual->timeline);
  for (const PairedRows& part : parts) {
    auto [expected, actual] = traces.read(site, shape, part);
    if (site.name == sites::attn_scores) {
      for (Matrix* scores : {&expected, &actual})
        clear_masked(*scores, shape, traces.actual->timeline, window);
    }
    for (size_t row = part.actual.begin; row < part.actual.end; ++row) {
      const size_t partner = part.expected_begin + row - part.actual.begin;
      const RowPair pair{row, shape, expected[row], actual[row],
                         by_golden ? traces.expected->drift.at(site)[partner] : Values()};
      (by_golden                            ? add_by_golden
       : limits.kind == Limits::Kind::Drift ? add_by_drift
                                            : add_by_tolerance)(tally, pair, limits);
      if (by_golden || limits.kind == Limits::Kind::Drift)
        tally.add_attention(row, pair.expected, pair.actual);
    }
  }
  SiteJudgement judgement = tally.finish(limits.method());
  // Limits that the user chose always count.
  if (!by_golden && judgement.result.status == reports::SiteStatus::Unjudged)
    judgement.result.status = reports::SiteStatus::Agrees;
  return judgement;
}

}  // namespace

RowShape TracePair::common_shape(Site site) const {
  RowShape shape = expected->sites.at(site).shape;
  const RowShape other = actual->sites.at(site).shape;
  if (shape.heads == 0 && other.heads > 0) shape = {other.heads, shape.width / other.heads};
  if (site.layout() == SiteLayout::Keys && shape.heads > 0) {
    shape.width = std::min(expected->timeline.longest(), actual->timeline.longest());
  }
  if (site.name == sites::logits)
    shape.width = setting_of(expected->info.config, "vocab").value_or(shape.width);
  expected.require_shape(site, shape);
  actual.require_shape(site, shape);
  return shape;
}

std::vector<PairedRows> TracePair::parts(Site site) const {
  if (!expected->sites.contains(site) || !actual->sites.contains(site)) return {};
  return pairing.parts(expected->rows_of(site), actual->rows_of(site), common_shape(site).cols());
}

std::pair<Matrix, Matrix> TracePair::read(Site site, RowShape shape, const PairedRows& rows) const {
  Matrix partner = expected.read(site, shape, rows.expected());
  partner.rows = rows.actual;
  return {std::move(partner), actual.read(site, shape, rows.actual)};
}

Limits Limits::general_drift(const Numerics& numerics) {
  if (numerics.has_schemes()) return {Kind::Drift, INFINITY};
  const CacheSpec& cache = numerics.cache;
  int bits = std::min(-std::ilogb(info(numerics.precision).roundoff), info(cache.type).bits);
  if (numerics.precision == Precision::Q8 || numerics.ggml_kernels)
    bits = std::min(bits, info(WeightType::Q8_0).bits);
  if (cache.mixed)
    bits = std::min({bits, info(cache.mixed->keys).bits, info(cache.mixed->values).bits});
  if (bits >= info(WeightType::F32).bits) return {Kind::Drift, 1e-3};
  if (bits >= info(WeightType::F16).bits) return {Kind::Drift, 0.1};
  if (bits >= info(WeightType::BF16).bits) return {Kind::Drift, 0.5};
  return {Kind::Drift, INFINITY};
}

std::string_view Limits::method() const {
  if (kind == Kind::Drift) return "drift";
  if (kind == Kind::Golden) return "golden";
  return kind == Kind::Exact ? "exact" : "tolerance";
}

std::vector<SiteJudgement> compare(const TracePair& traces, const SiteFilter& filter,
                                   const Limits& limits) {
  std::vector<Site> sites;
  for (const Site site : traces.expected->sites_in_order()) {
    const bool is_listed = site.name.is_built_in() || traces.actual->sites.contains(site);
    if (filter.judges(site) && is_listed) sites.push_back(site);
  }
  // The logits are the largest site by far, so they must not be left for last.
  const size_t shift = !sites.empty() && sites.back().name == sites::logits ? sites.size() - 1 : 0;
  std::vector<SiteJudgement> judgements(sites.size());
  Progress progress("comparing");
  traces.compute.for_each({0, sites.size()}, [&](size_t turn) {
    progress.update(static_cast<double>(turn) / static_cast<double>(sites.size()));
    const size_t index = (turn + shift) % sites.size();
    judgements[index] = compare_site(traces, sites[index], limits);
  });
  return judgements;
}

}  // namespace lockstep
