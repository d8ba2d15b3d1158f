#include "harness/replay/responses.hpp"

#include <set>

namespace lockstep {
namespace {

// Small enough to stand for a derivative, and far above the rounding of f32.
constexpr double nudge_size = 1.0 / 64;

}  // namespace

Responses::Responses(const ReplayPlan& plan, const Recomputer& recomputer, Windows windows,
                     std::vector<Nudge> of_interest)
    : plan_(plan),
      recomputer_(recomputer),
      windows_(std::move(windows)),
      nudges_(std::move(of_interest)) {}

RowRange Responses::window_of(size_t index) const {
  const auto found = windows_.find(plan_.graph[index].stream);
  return found != windows_.end() ? found->second : RowRange();
}

std::vector<size_t> Responses::reaching(size_t index) const {
  std::set<size_t> found;
  for (const size_t input : plan_.graph[index].inputs) {
    if (!runs_.contains(input)) continue;
    for (const auto& [nudge, values] : runs_.at(input)) found.insert(nudge);
  }
  found.erase(plain);
  return {found.begin(), found.end()};
}

Matrix Responses::input_under(size_t index, size_t input, RowRange rows, size_t nudge) const {
  const size_t source = plan_.graph[index].inputs[input];
  if (reference::reads_other_rows(plan_.graph[index].op, input))
    rows = plan_.rows_read(index, input, rows);
  if (!runs_.contains(source)) return recomputer_.values_of(source, rows);
  const Runs& runs = runs_.at(source);
  const Matrix& own = runs.at(runs.contains(nudge) ? nudge : plain);
  if (RowSet(own.rows).contains(rows)) return own.slice(rows);
  // The rows outside the window stay as they are.
  Matrix values = recomputer_.values_of(source, rows);
  for (size_t row = own.rows.begin; row < std::min(own.rows.end, rows.end); ++row)
    std::ranges::copy(own[row], values[row].begin());
  return values;
}

Responses::Runs Responses::evaluate(size_t index, RowRange rows,
                                    std::span<const size_t> nudges) const {
  const reference::Node& node = plan_.graph[index];
  const size_t together = reference::multiplies_by_weights(node.op) ? nudges.size() : 1;
  Runs runs;
  for (; !nudges.empty(); nudges = nudges.subspan(together)) {
    std::vector<Matrix> inputs(node.inputs.size());
    const RowRange all{rows.begin, rows.begin + together * rows.size()};
    reference::Call call{plan_.timeline_of(index), all, {}, recomputer_.compute_for(index, true)};
    for (size_t i = 0; i < inputs.size(); ++i) {
      inputs[i] = input_under(index, i, rows, nudges[0]);
      for (size_t next = 1; next < together; ++next)
        inputs[i].append(input_under(index, i, rows, nudges[next]));
      if (together > 1) inputs[i].rows.end = all.end;
      if (plan_.graph[node.inputs[i]].stream != node.stream)
        call.other_stream = &plan_.timeline_of(node.inputs[i]);
      call.inputs.push_back(&inputs[i]);
    }
    reference::Op op = node.op;
    if (nudges[0] != plain && nudges_[nudges[0]].change != nullptr)
      nudges_[nudges[0]].change(op, 1 + nudge_size);
    const Matrix results = reference::evaluate(op, call);
    for (size_t i = 0, first = rows.begin; i < together; ++i, first += rows.size())
      (runs[nudges[i]] = results.slice({first, first + rows.size()})).rows = rows;
  }
  return runs;
}

void Responses::carry(size_t index, RowRange rows) {
  const reference::Node& node = plan_.graph[index];
  const RowRange window = window_of(index);
  rows = {std::max(rows.begin, window.begin), std::min(rows.end, window.end)};
  // The engine's choices of experts are kept, as another choice is no small change.
  if (rows.begin >= rows.end || node.type.dtype == reference::Dtype::Integer) return;
  std::vector<size_t> nudges = reaching(index);
  for (size_t nudge = 0; nudge < nudges_.size(); ++nudge) {
    if (nudges_[nudge].change == nullptr || std::ranges::count(nudges, nudge) > 0) continue;
    if (reference::Op op = node.op; nudges_[nudge].change(op, 1)) nudges.push_back(nudge);
  }
  Runs runs;
  if (!nudges.empty()) {
    nudges.push_back(plain);
    runs = evaluate(index, rows, nudges);
  }
  for (size_t nudge = 0; nudge < nudges_.size(); ++nudge) {
    if (nudges_[nudge].scaled != index) continue;
    if (runs.empty()) runs[plain] = recomputer_.values_of(index, rows);
    for (double& value : (runs[nudge] = runs[plain]).values) value *= 1 + nudge_size;
  }
  if (runs.empty()) return;
  // Later ops take any rows that were recorded from the trace.
  const RowSet recorded = plan_.trusted_rows(index).intersect(RowSet(rows));
  for (const RowRange part : recorded.runs()) {
    const Matrix values = plan_.read(index, part);
    for (auto& [nudge, run] : runs) std::ranges::copy(values.values, run[part.begin].begin());
  }
  runs_[index] = std::move(runs);
}

void Responses::for_each_slope(size_t index, RowRange rows, const Use& use) const {
  const std::vector<size_t> all = reaching(index);
  const size_t most = RowSet::rows_per_part(rows.size() * plan_.shape_of(index).cols());
  std::optional<Matrix> unchanged;
  for (size_t first = 0; first < all.size(); first += most) {
    const auto some = std::span(all).subspan(first, std::min(most, all.size() - first));
    std::vector<size_t> nudges(some.begin(), some.end());
    if (!unchanged) nudges.push_back(plain);
    Runs runs = evaluate(index, rows, nudges);
    if (!unchanged) unchanged = std::move(runs.extract(plain).mapped());
    for (auto& [nudge, slope] : runs) {
      for (size_t i = 0; i < slope.values.size(); ++i)
        slope.values[i] = (slope.values[i] - unchanged->values[i]) / nudge_size;
      use(nudges_[nudge], slope);
    }
  }
}

}  // namespace lockstep
