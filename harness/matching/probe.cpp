#include "harness/matching/probe.hpp"

#include <numeric>
#include <set>

#include "base/dense_math.hpp"
#include "harness/trace/aligned.hpp"

namespace lockstep::matching {
namespace {

constexpr size_t probe_rows = 8;
constexpr size_t sketched_columns = 64;
constexpr double farthest_related = 0.7;  // an angle of 45 degrees
// A few values may point the same way by chance.
constexpr size_t few_values = 16;
constexpr double farthest_related_of_few = 0.05;

// Over the values that are finite in both.
class Comparison {
 public:
  void add(double x, double y) {
    if (!std::isfinite(x + y)) return;
    xx_ += x * x;
    yy_ += y * y;
    xy_ += x * y;
    errors_ += (x - y) * (x - y);
    is_empty_ = false;
  }

  double distance() const {
    constexpr double weight_of_a_factor = 0.1;
    if (errors_ == 0) return is_empty_ ? 1 : 0;
    if (xy_ <= 0) return 1;
    const double relative = std::sqrt(errors_ / std::max(xx_, yy_));
    const double sine = std::sqrt(std::max(0.0, 1 - xy_ / xx_ * xy_ / yy_));
    return std::min(relative, sine + weight_of_a_factor * relative);
  }

 private:
  double xx_ = 0, yy_ = 0, xy_ = 0, errors_ = 0;
  bool is_empty_ = true;
};

// The order of the chosen experts is free.
double distance_of_choices(std::span<const double> ids, std::span<const float> others) {
  return std::ranges::is_permutation(ids, others, [](double a, double b) { return a == b; }) ? 0
                                                                                             : 1;
}

// Of two sketches: unless most rows are at a wide angle, and none at a narrow one.
LOCKSTEP_FOR_EACH_CPU bool may_be_related(std::span<const float> a, std::span<const float> b,
                                          size_t rows) {
  constexpr float cosine_of_wide = 0.45F;
  constexpr float cosine_of_narrow = 0.998F;
  const size_t cols = a.size() / rows;
  size_t wide = 0;
  for (size_t first = 0; first < a.size(); first += cols) {
    float cosine = 0;
#pragma omp simd reduction(+ : cosine)
    for (size_t i = first; i < first + cols; ++i) cosine += a[i] * b[i];
    if (cosine > cosine_of_narrow) return true;
    wide += cosine < cosine_of_wide ? 1 : 0;
  }
  return 2 * wide <= rows;
}

RowRange first_recorded_rows(const Trace& trace) {
  const RowRange run = trace.all_rows().without(trace.unrecorded_rows()).runs().at(0);
  return {run.begin, std::min(run.begin + probe_rows, run.end)};
}

// Such as the cosines of RoPE.
bool follows_from_positions(const reference::Graph& graph, size_t node) {
  const auto is_positions = [&](size_t input) {
    return reference::gives_positions(graph[input].op);
  };
  return !graph[node].inputs.empty() && std::ranges::all_of(graph[node].inputs, is_positions) &&
         reference::has_steps(graph[node].op);
}

}  // namespace

Probe::Probe(const Trace& of_engine, const reference::Graph& of_model, QkOrder stored,
             QkOrder wanted)
    : trace(of_engine),
      graph(of_model),
      rows(first_recorded_rows(of_engine)),
      stored_(stored),
      wanted_(wanted) {
  for (const LooseTensor& tensor : trace.loose) {
    const Matrix first = tensor.stored.rows.contains(rows) ? tensor.read(rows) : Matrix();
    values_.emplace_back(first.values.begin(), first.values.end());
  }
}

bool Probe::suits(size_t node, const Part& part) const {
  const LooseTensor& tensor = trace.loose[part.tensor];
  const RowShape shape = shape_of(node);
  if (values_[part.tensor].empty() || part.width != shape.cols()) return false;
  if (graph[node].type.has(reference::AxisMark::Key)) {
    return part.column == 0 && tensor.stored.shape.heads == shape.heads &&
           tensor.stored.shape.width >= shape.width;
  }
  return !tensor.grows && part.column + part.width <= tensor.stored.shape.cols();
}

std::vector<Part> Probe::parts_for(size_t node) const {
  const size_t width = shape_of(node).cols();
  std::vector<Part> parts;
  for (size_t tensor = 0; tensor < values_.size(); ++tensor) {
    const size_t cols = trace.loose[tensor].stored.shape.cols();
    std::set<size_t> columns{0};
    // Q, K and V are fused in that order, and the last two are equally wide.
    if (cols > width) columns.insert(cols - width);
    if (cols >= 2 * width) columns.insert({width, cols - 2 * width});
    for (const size_t column : columns) {
      const bool is_sliver = cols > width && width < few_values;
      if (!is_sliver && suits(node, {tensor, column, width}))
        parts.push_back({tensor, column, width});
    }
  }
  return parts;
}

std::vector<size_t> Probe::columns_of(size_t node, const Part& part) const {
  const RowShape shape = shape_of(node);
  const size_t stride = graph[node].type.has(reference::AxisMark::Key)
                            ? trace.loose[part.tensor].stored.shape.width
                            : shape.width;
  const bool reorders = graph[node].site.layout() == SiteLayout::RotaryHeads && stored_ != wanted_;
  std::vector<size_t> columns(part.width);
  for (size_t head = 0; head < part.width / shape.width; ++head) {
    for (size_t i = 0; i < shape.width; ++i) {
      const size_t moved = reorders ? interleaved_index(i, shape.width) : i;
      const bool to_halves = wanted_ == QkOrder::Halves;
      columns[head * shape.width + (to_halves ? i : moved)] =
          part.column + head * stride + (to_halves ? moved : i);
    }
  }
  return columns;
}

// The median over the rows, as a row may have gone to other experts or overflowed.
double Probe::distance(size_t node, const Matrix& values, const Part& part) const {
  const bool is_choice = reference::kind_of(graph[node].op) == reference::OpKind::Choice;
  const bool has_keys = graph[node].type.has(reference::AxisMark::Key);
  const size_t cols = values_[part.tensor].size() / rows.size();
  const std::vector<size_t> columns = columns_of(node, part);
  std::vector<double> distances;
  for (size_t row = rows.end; row-- > rows.begin;) {
    const auto own = std::span(values_[part.tensor]).subspan((row - rows.begin) * cols, cols);
    Comparison comparison;
    for (size_t i = 0; i < part.width; ++i) {
      if (!has_keys || values[row][i] != 0) comparison.add(values[row][i], own[columns[i]]);
    }
    distances.push_back(is_choice
                            ? distance_of_choices(values[row], own.subspan(part.column, part.width))
                            : comparison.distance());
  }
  std::ranges::sort(distances);
  const double median = distances[distances.size() / 2];
  // Early cosines are all near 1, and so point the same way as any values of one sign.
  if (distances.front() >= farthest_related_of_few && follows_from_positions(graph, node)) return 1;
  // A wrong rotation may spoil every row but the first.
  const bool has_a_right_row = distances.front() < farthest_related_of_few && !is_choice &&
                               !has_keys && part.width >= few_values && median < 1;
  return has_a_right_row ? std::min(median, farthest_related) : median;
}

Probe::Sketch Probe::sketch_of(const std::function<double(size_t, size_t)>& value_at,
                               size_t cols) const {
  const size_t kept = cols > 2 * sketched_columns ? sketched_columns : cols;
  Sketch sketch;
  for (size_t row = rows.begin; row < rows.end; ++row) {
    std::vector<double> own;
    for (size_t sample = 0; sample < kept; ++sample) {
      const double value = value_at(row, (sample * cols / kept + row) % cols);
      own.push_back(std::isfinite(value) ? value : 0);
    }
    const double length = std::sqrt(reference::dot(own, own));
    for (const double value : own)
      sketch.values.push_back(static_cast<float>(length > 0 ? value / length : 0));
    sketch.has_an_empty_row |= !(length > 0);
  }
  return sketch;
}

const Probe::Sketches& Probe::sketches_for(size_t node) const {
  const RowShape shape = shape_of(node);
  const bool is_rotary = graph[node].site.layout() == SiteLayout::RotaryHeads;
  const auto [found, is_new] = sketches_.try_emplace({shape.cols(), is_rotary ? shape.width : 0});
  if (!is_new) return found->second;
  const std::vector<size_t> columns = columns_of(node, {0, 0, shape.cols()});
  for (const Part& part : parts_for(node)) {
    const std::vector<float>& own = values_[part.tensor];
    const auto value_at = [&](size_t row, size_t i) {
      return own[(row - rows.begin) * (own.size() / rows.size()) + part.column + columns[i]];
    };
    found->second.emplace_back(part, sketch_of(value_at, shape.cols()));
  }
  return found->second;
}

std::vector<Part> Probe::parts_like(size_t node, const Matrix& values) const {
  if (graph[node].type.has(reference::AxisMark::Key) ||
      reference::kind_of(graph[node].op) == reference::OpKind::Choice)
    return parts_for(node);
  const Sketch own = sketch_of([&](size_t row, size_t i) { return values[row][i]; }, values.cols);
  std::vector<Part> parts;
  for (const auto& [part, other] : sketches_for(node)) {
    if ((own.has_an_empty_row && other.has_an_empty_row) ||
        may_be_related(own.values, other.values, rows.size()))
      parts.push_back(part);
  }
  return parts;
}

std::vector<Candidate> Probe::candidates(size_t node, const Matrix& values) const {
  std::vector<Candidate> found;
  for (const Part& part : parts_like(node, values))
    found.push_back({part, distance(node, values, part)});
  const double farthest = values.cols < few_values ? farthest_related_of_few : farthest_related;
  std::erase_if(found, [&](const Candidate& one) { return one.distance > farthest; });
  std::ranges::stable_sort(found, {}, &Candidate::distance);
  return found;
}

Matrix Probe::values_of(size_t node, const Part& part) const {
  const Matrix whole = trace.loose[part.tensor].read(rows);
  const std::vector<size_t> columns = columns_of(node, part);
  Matrix values(rows, part.width);
  for (size_t row = rows.begin; row < rows.end; ++row) {
    for (size_t i = 0; i < part.width; ++i) values[row][i] = whole[row][columns[i]];
  }
  return values;
}

std::optional<Matrix> Probe::recorded(size_t node) const {
  const Site site = graph[node].site;
  if (!trace.rows_of(site).contains(rows)) return std::nullopt;
  const AlignedTrace aligned(trace, stored_, wanted_);
  aligned.require_shape(site, shape_of(node));
  return aligned.read(site, shape_of(node), rows);
}

}  // namespace lockstep::matching
