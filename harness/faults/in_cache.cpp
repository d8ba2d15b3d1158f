#include <algorithm>

#include "harness/faults/key_ranges.hpp"

namespace lockstep::faults {
namespace {

using reference::Attention;

// The causal mask hides the slots past the end from every row of a step but the last.
void plant_overread(engine::Attention& op, Planting& planting) {
  size_t& end = own_ranges(op, planting).back().end;
  end = std::min(end + static_cast<size_t>(planting.value), op.keys.back().end());
}

// A zeroed slot scores 0 and adds nothing, so it only takes a share of the probability.
void overread(Attention& op, Trial& trial, const Guess& guess, const Clue& /*clue*/) {
  const Timeline& timeline = trial.timeline;
  then_by_head(op.shape, trial,
               [&timeline, guess](size_t row, std::span<const double> scores, std::span<double> y) {
                 if (guess.variant == 0 && timeline.step_mates(row).back() != row) return;
                 const double filled =
                     guess.variant == 2 ? static_cast<double>(timeline.depth(row) + 1) : 0;
                 double total = 0;
                 for (const double score : scores) total += std::exp(score);
                 for (double& value : y) value /= 1 + std::max(0.0, guess.value - filled) / total;
               });
}

std::vector<Guess> overread_counts(const Clue& clue) {
  std::vector<Guess> guesses;
  if (clue.node.role != SiteKind::AttnContext) return guesses;
  for (size_t variant = 0; variant < 3; ++variant) {
    for (const Guess& guess : geometric(1, 4096, 8, variant)) guesses.push_back(guess);
  }
  return guesses;
}

void plant_stride(engine::Store& op, Planting& /*planting*/) {
  op.stride = info(op.page.type).block_bytes;
}

// Each row overwrites all but the first value of the one before, so the cache holds a few rows of
// debris and then zeros. To reproduce that, the keys and values become a row of zeros and the
// debris as it is after each step, and the mask points each row at its own step's.
void stride(Attention& /*op*/, Trial& trial, const Guess& /*guess*/, const Clue& /*clue*/) {
  const Timeline& timeline = trial.timeline;
  const size_t width = trial.inputs[1]->cols;
  if (trial.inputs.back()->cols != width) return;
  const size_t zeros = trial.inputs[1]->rows.end;
  std::map<size_t, RowRange> debris;  // by the last row that was written
  size_t end = zeros + 1;
  for (size_t row = trial.rows.begin; row < trial.rows.end; ++row) {
    const size_t last = timeline.step_mates(row).back();
    const RowRange own{end, end + timeline.depth(last) / width + 2};
    if (debris.try_emplace(last, own).second) end = own.end;
  }
  for (const size_t input : {1, 2}) {
    trial.rearrange(input, [&](const Matrix& written) {
      Matrix cache({0, end}, width);
      for (const auto& [last, rows] : debris) {
        double* slot = cache[rows.begin].data();
        for (const size_t key : timeline.history(last)) std::ranges::copy(written[key], slot++);
      }
      return cache;
    });
  }
  trial.change_mask([&timeline, debris, zeros](size_t row, std::vector<size_t>& keys) {
    const RowRange own = debris.at(timeline.step_mates(row).back());
    for (size_t& key : keys)
      key = timeline.depth(key) < own.size() ? own.begin + timeline.depth(key) : zeros;
  });
}

// A reset that leaves the cache's length alone: new rows go after the old ones, and see them.
void plant_stale(engine::Op& op, Planting& planting) {
  if (auto* store = std::get_if<engine::Store>(&op)) {
    auto& [written, kept] = planting.caches[store->page.data];
    if (store->slot == 0) kept = written;
    store->slot = std::min(store->slot + kept, store->page.slots - store->in.count);
    written = store->slot + store->in.count;
  } else if (auto* attention = std::get_if<engine::Attention>(&op)) {
    const engine::CachePage& page = attention->keys.front();
    for (engine::KeyRange& range : own_ranges(*attention, planting))
      range.end = std::min(range.end + planting.caches[page.data].kept, page.end());
  }
}

// Variant 0 keeps every row that was rewound, and variant 1 those that no new row has overwritten.
void stale(Attention& /*op*/, Trial& trial, const Guess& guess, const Clue& /*clue*/) {
  trial.change_mask([&timeline = trial.timeline, guess](size_t row, std::vector<size_t>& keys) {
    const size_t hidden = timeline.depth(row) + 1 - keys.size();  // by a window
    const size_t written = timeline.depth(timeline.step_mates(row).back());
    std::map<size_t, size_t> old;  // by slot
    for (size_t key = 0; key <= row; ++key) {
      if (timeline[key].sequence != timeline[row].sequence) continue;
      if (guess.variant == 0 || timeline.depth(key) > written)
        old[guess.variant == 0 ? old.size() : timeline.depth(key)] = key;
    }
    if (guess.variant == 0) keys.clear();
    for (const auto& [slot, key] : old) {
      if (slot >= hidden) keys.push_back(key);
    }
  });
}

std::vector<Guess> after_a_rewind(const Clue& clue) {
  if (clue.timeline.rewinds().empty()) return {};
  return {{0, 0}, {0, 1}};
}

void plant_keys_as_values(engine::Attention& op, Planting& /*planting*/) { op.values = op.keys; }

}  // namespace

std::vector<Fault> in_cache() {
  return {
      {.name = "cache-overread",
       .description = "attends to unwritten, zeroed slots past the end",
       .advice = "Look at the length that attention is given, and at whether padding is masked.",
       .shows_at = "attention",
       .sites = in_probs,
       .parameter = {{.name = "slots",
                      .kind = Parameter::Kind::Count,
                      .usual = 4,
                      .lowest = 0,
                      .is_fitted = true}},
       .plant = plant_in<engine::Attention, plant_overread>,
       .needs = Needs::SpareSlots,
       .suppose = suppose_in<Attention, overread>,
       .guesses = overread_counts,
       .variants = {"each step's last row sees that many more", "every row sees that many more",
                    "every row sees that many in all"}},
      {.name = "cache-stride",
       .description = "advances the cache by one element instead of one row",
       .advice = "Look at the write offset, which is the position times the width of a row.",
       .shows_at = "attention",
       .sites = in_scores,
       .plant = plant_in<engine::Store, plant_stride>,
       .suppose = suppose_in<Attention, stride>},
      {.name = "cache-stale",
       .description = "still sees the rows from before a reset",
       .advice = "Look at what a reset clears: the cache's length as well as the position.",
       .shows_at = "attention",
       .sites = in_scores,
       .plant = plant_stale,
       .needs = Needs::Reset,
       .suppose = suppose_in<Attention, stale>,
       .guesses = after_a_rewind,
       .variants = {"new rows go after the old ones", "old rows stay until they are overwritten"}},
      {.name = "cache-k-as-v",
       .description = "reads keys where values are meant",
       .advice = "Look at the pointer or offset of the value cache.",
       .shows_at = "attn_context",
       .sites = {SiteKind::AttnContext},
       .plant = plant_in<engine::Attention, plant_keys_as_values>},
  };
}

}  // namespace lockstep::faults
