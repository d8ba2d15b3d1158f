#include "harness/replay/past.hpp"

#include "base/error.hpp"
#include "base/progress.hpp"
#include "harness/replay/noisy_pass.hpp"

namespace lockstep {
namespace {

// A run of only these rows and those that they follow. Adds where each of them lies in it.
Timeline timeline_of(const RowSet& rows, const Timeline& whole, std::map<size_t, size_t>& places) {
  Timeline own;
  int32_t sequence = 0;  // each is one step
  for (const RowRange single : rows.parts(1, 1)) {
    if (rows.contains(single.end) && whole.previous(single.end) == single.begin)
      continue;  // the next row's history has it
    const std::vector<size_t> history = whole.history(single.begin);
    const auto first_new =
        std::ranges::find_if(history, [&](size_t row) { return !places.contains(row); });
    if (first_new != history.begin()) {
      const Fork shared{sequence, sequence, own[places.at(*std::prev(first_new))].sequence,
                        static_cast<int32_t>(first_new - history.begin())};
      own.fork({&shared, 1});
    }
    for (const size_t row : std::span(first_new, history.end())) {
      places[row] = own.size();
      own.append({whole[row].token, whole[row].position, sequence, sequence});
    }
    ++sequence;
  }
  std::erase_if(places, [&](const auto& place) { return !rows.contains(place.first); });
  return own;
}

// Errors that have come through many layers have a longer tail than a few runs show. This is the
// room that a span across layers gives a row.
void widen(Ensemble& values) {
  for (Matrix& run : values.noisy) {
    for (size_t i = 0; i < run.values.size(); ++i)
      run.values[i] = std::lerp(values.exact.values[i], run.values[i], row_rms_limit);
  }
}

}  // namespace

Past::Past(const AlignedTrace& trace, const reference::Graph& graph,
           const std::vector<bool>& wanted, const Numerics& numerics,
           const reference::Compute& compute) {
  const Timeline timeline = timeline_of(trace->unrecorded_rows(), trace->timeline, places_);
  Progress progress("recomputing cached tokens");
  const NoisyPass pass{
      graph, timeline, numerics, compute, trace.stored_order(), noisy_runs_for(timeline)};
  concerning(fmt::format("trace '{}': its cached tokens cannot be recomputed", trace->name), [&] {
    pass.run(wanted, [&](size_t node, const Ensemble& values) {
      progress.update(static_cast<double>(node) / static_cast<double>(graph.size()));
      values_[node].append(values);
    });
  });
  for (auto& [node, values] : values_) {
    if (graph[node].type.dtype != reference::Dtype::Integer) widen(values);
  }
}

void Past::fill(size_t node, Matrix& values) const {
  const auto own = values_.find(node);
  if (own == values_.end()) return;
  for (auto place = places_.lower_bound(values.rows.begin);
       place != places_.lower_bound(values.rows.end); ++place)
    std::ranges::copy(own->second.exact[place->second], values[place->first].begin());
}

Ensemble Past::with_noisy_runs(size_t node, Matrix filled) const {
  const auto own = values_.find(node);
  const std::ranges::subrange places(places_.lower_bound(filled.rows.begin),
                                     places_.lower_bound(filled.rows.end));
  Ensemble values{std::move(filled), {}};
  if (own == values_.end() || places.empty()) return values;
  for (const Matrix& run : own->second.noisy) {
    Matrix& whole = values.noisy.emplace_back(values.exact);
    for (const auto& [row, place] : places) std::ranges::copy(run[place], whole[row].begin());
  }
  return values;
}

}  // namespace lockstep
