// The listed faults of causal attention: its heads, its mask, its softmax and its cache.

#include "harness/causes/generators/generators.hpp"
#include "harness/causes/generators/key_rule.hpp"
#include "harness/causes/narrow_types.hpp"

namespace lockstep::generators {
namespace {

using reference::attention_shape;
using Keys = std::vector<size_t>;

// Multiplies each head's result by share_of(row, its scores).
template <typename ShareOf>
void scale_heads(Trial& trial, const ShareOf& share_of) {
  trial.afterwards = [&trial, share_of](Matrix& out) {
    const reference::AttentionShape& shape = *attention_shape(trial.op);
    trial.call().compute.for_each(out.rows, [&](size_t row) {
      const auto visible = reference::visible_keys(shape, trial.call(), row);
      for (size_t head = 0; head < shape.heads; ++head) {
        const double share = share_of(row, reference::head_scores(shape, (*trial.inputs[0])[row],
                                                                  *trial.inputs[1], visible, head));
        for (double& value : out[row].subspan(head * shape.value_dim(), shape.value_dim()))
          value *= share;
      }
    });
  };
}

// Tiling the KV heads gives head h the one at h mod n.
void tile_kv_heads(Trial& trial) {
  reference::AttentionShape& shape = *attention_shape(trial.op);
  for (size_t input = 1; input < trial.inputs.size(); ++input) {
    trial.rearrange(input, [&](const Matrix& heads) {
      Matrix tiled(heads.rows, heads.cols / shape.kv_heads * shape.heads);
      for (size_t row = heads.rows.begin; row < heads.rows.end; ++row) {
        for (size_t i = 0; i < tiled.cols; ++i) tiled[row][i] = heads[row][i % heads.cols];
      }
      return tiled;
    });
  }
  shape.kv_heads = shape.heads;
}

void unmask_step(Trial& trial) {
  trial.change_mask([&](size_t row, Keys& keys) {
    for (const size_t mate : trial.timeline.step_mates(row)) {
      if (mate > row) keys.push_back(mate);
    }
  });
}

void mask_from_zero(bool spares_single_rows, Trial& trial) {
  const size_t window = attention_shape(trial.op)->window;
  trial.change_mask([&](size_t row, Keys& keys) {
    const Keys mates = trial.timeline.step_mates(row);
    if (spares_single_rows && mates.size() == 1) return;
    keys = trial.timeline.history(row);
    keys.resize(keys.size() - trial.timeline.depth(mates.front()));
    if (window > 0 && keys.size() > window)
      keys.erase(keys.begin(), keys.end() - static_cast<ptrdiff_t>(window));
  });
}

// Without one, a mask from zero shows a lone row one key, as many other faults do.
bool has_a_later_chunk(const Timeline& timeline) {
  for (size_t row = 0; row < timeline.size(); ++row) {
    const auto before = timeline.previous(row);
    const bool goes_on = before && timeline[*before].step != timeline[row].step;
    if (goes_on && timeline.step_mates(row).size() > 1) return true;
  }
  return false;
}

// A zeroed slot scores 0 and adds nothing, so it only takes a share of the probability.
void add_overread(Suspect& suspect, const char* what, bool in_every_row, bool is_a_total) {
  suspect
      .add("cache-overread", what,
           [=](Trial& trial) {
             scale_heads(trial, [=, &trial](size_t row, std::span<const double> scores) {
               if (!in_every_row && trial.timeline.step_mates(row).back() != row) return 1.0;
               const double filled =
                   is_a_total ? static_cast<double>(trial.timeline.depth(row) + 1) : 0;
               double total = 0;
               for (const double score : scores) total += std::exp(score);
               return 1 / (1 + std::max(0.0, trial.value - filled) / total);
             });
           })
      .starts = geometric(1, 4096, 8);
}

// Each row overwrites all but the first value of the one before, so the cache holds a few rows of
// debris and then zeros. To reproduce that, the keys and values become a row of zeros and the
// debris as it is after each step, and the mask points each row at its own step's.
void stride_by_element(Trial& trial) {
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
  trial.change_mask([&timeline, debris, zeros](size_t row, Keys& keys) {
    const RowRange own = debris.at(timeline.step_mates(row).back());
    for (size_t& key : keys)
      key = timeline.depth(key) < own.size() ? own.begin + timeline.depth(key) : zeros;
  });
}

// The cache keeps every row that was rewound, or those that no new row has overwritten.
void keep_stale_rows(bool keeps_all, Trial& trial) {
  trial.change_mask([&, &timeline = trial.timeline](size_t row, Keys& keys) {
    const size_t hidden = timeline.depth(row) + 1 - keys.size();  // by a window
    const size_t written = timeline.depth(timeline.step_mates(row).back());
    std::map<size_t, size_t> old;  // by slot
    for (size_t key = 0; key <= row; ++key) {
      if (timeline[key].sequence != timeline[row].sequence) continue;
      if (keeps_all || timeline.depth(key) > written)
        old[keeps_all ? old.size() : timeline.depth(key)] = key;
    }
    if (keeps_all) keys.clear();
    for (const auto& [slot, key] : old) {
      if (slot >= hidden) keys.push_back(key);
    }
  });
}

}  // namespace

// Only the first can show in recorded scores, which have no column for a key that should not be
// there.
void in_masks(Suspect& suspect) {
  if (!reference::reads_cache(suspect.node.op)) return;
  suspect.add("gqa-mapping", "", tile_kv_heads);
  if (!is_causal_attention(suspect.node)) return;
  suspect.add("mask-missing", "", unmask_step);
  if (has_a_later_chunk(suspect.timeline)) {
    suspect.add("mask-offset", "", std::bind_front(mask_from_zero, false));
    suspect.add("mask-offset", "single rows are spared", std::bind_front(mask_from_zero, true));
  }
  suspect.add("window-ignored", "", [](Trial& trial) { attention_shape(trial.op)->window = 0; });
  for (const Precision type : {Precision::F32, Precision::F16}) {
    suspect.add("softmax-unstable", "exp() overflows " + std::string(info(type).name),
                [type](Trial& trial) {
                  scale_heads(trial, [type](size_t, std::span<const double> scores) {
                    return surviving_share(scores, type);
                  });
                });
  }
  add_overread(suspect, "each step's last row sees that many more", false, false);
  add_overread(suspect, "every row sees that many more", true, false);
  add_overread(suspect, "every row sees that many in all", true, true);
  suspect.add("cache-stride", "", stride_by_element);
  if (suspect.timeline.rewinds().empty()) return;
  suspect.add("cache-stale", "new rows go after the old ones",
              std::bind_front(keep_stale_rows, true));
  suspect.add("cache-stale", "old rows stay until they are overwritten",
              std::bind_front(keep_stale_rows, false));
}

}  // namespace lockstep::generators
