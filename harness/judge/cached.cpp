#include "harness/judge/cached.hpp"

#include <algorithm>
#include <deque>

#include "reference/cache_rounding.hpp"

namespace lockstep {
namespace {

// One layer's keys or values, as the cache holds them at a step.
class CachedRows {
 public:
  // A span's noisy runs stay unrounded. An engine's own keys would round differently near ties, so
  // there the rounding has to count as noise.
  CachedRows(const SpanValues& source, WeightType hot, WeightType cold, const KeyLayout& layout)
      : values_(source), cold_(cold), is_cold_(source.exact.rows.end), order_(source.exact.cols) {
    for (size_t i = 0; i < order_.size(); ++i) {
      const size_t column = i % layout.head_dim;
      const size_t other = layout.cached == layout.replayed
                               ? i
                               : i - column + interleaved_index(column, layout.head_dim);
      if (layout.cached == QkOrder::Halves) {
        order_[i] = other;
      } else {
        order_[other] = i;
      }
    }
    for (size_t row = 0; row < is_cold_.size(); ++row) round(row, hot);
  }

  // Steps must not go back.
  const SpanValues& at(const Timeline& timeline, int32_t step) {
    for (size_t row = 0; row < is_cold_.size(); ++row) {
      if (is_cold_[row] || !timeline.is_cold(row, step)) continue;
      is_cold_[row] = true;
      round(row, cold_);
    }
    return values_;
  }

 private:
  void round(size_t row, WeightType type) {
    std::vector<double> stored(order_.size());
    for (size_t i = 0; i < stored.size(); ++i) stored[i] = values_.exact[row][order_[i]];
    reference::round_as_cached(type, stored);
    for (size_t i = 0; i < stored.size(); ++i) values_.exact[row][order_[i]] = stored[i];
  }

  SpanValues values_;
  WeightType cold_;
  std::vector<bool> is_cold_;
  std::vector<size_t> order_;  // for each column of the cache, replay's column
};

void append(Replayed& whole, Replayed part) {
  if (whole.noise.values.empty()) {
    whole = std::move(part);
    return;
  }
  whole.noise.append(part.noise);
  whole.values.exact.append(part.values.exact);
  for (size_t run = 0; run < part.values.noisy.size(); ++run)
    whole.values.noisy[run].append(part.values.noisy[run]);
}

// The rows from `first` on that no quantisation separates.
size_t end_of_epoch(const Timeline& timeline, size_t first, size_t end) {
  int32_t next_event = INT32_MAX;
  for (const Quantization& event : timeline.quantizations()) {
    if (event.step > timeline[first].step) next_event = std::min(next_event, event.step);
  }
  size_t row = first + 1;
  while (row < end && timeline[row].step < next_event) ++row;
  return row;
}

}  // namespace

Replayed replay_through_cache(const reference::Node& node, reference::Call call,
                              std::vector<const SpanValues*> inputs, const Numerics& numerics,
                              const KeyLayout& keys) {
  const CacheSpec& cache = numerics.cache;
  const bool ages = cache.mixed && cache.mixed->applies_to(node.site.layer);
  std::deque<CachedRows> cached;
  cached.emplace_back(*inputs[1], cache.type, ages ? cache.mixed->keys : cache.type, keys);
  if (inputs.size() > 2)
    cached.emplace_back(*inputs[2], cache.type, ages ? cache.mixed->values : cache.type,
                        KeyLayout{keys.head_dim});

  Replayed whole;
  const RowRange rows = call.rows;
  for (size_t first = rows.begin; first < rows.end; first = call.rows.end) {
    call.rows = {first, end_of_epoch(call.timeline, first, rows.end)};
    for (size_t i = 0; i < cached.size(); ++i)
      inputs[i + 1] = &cached[i].at(call.timeline, call.timeline[first].step);
    append(whole, replay_op(node.op, call, inputs, numerics));
  }
  return whole;
}

}  // namespace lockstep
