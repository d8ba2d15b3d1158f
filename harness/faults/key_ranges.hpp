#pragma once

#include "harness/faults/faults.hpp"

// What faults in masks and caches share. They are supposed at attn_context alone: recorded scores
// have no column for a key that should not be there.
namespace lockstep::faults {

inline const std::vector<SiteKind> in_scores = {SiteKind::AttnScores, SiteKind::AttnContext};
inline const std::vector<SiteKind> in_probs = {SiteKind::AttnProbs, SiteKind::AttnContext};

// The op's ranges, for changing.
inline std::vector<engine::KeyRange>& own_ranges(engine::Attention& op, Planting& planting) {
  planting.visible.assign(op.visible.begin(), op.visible.end());
  op.visible = planting.visible;
  return planting.visible;
}

// Calls change(row, scores, y) with each head's scores and result.
template <typename Change>
void then_by_head(const reference::AttentionShape& shape, Trial& trial, const Change& change) {
  trial.afterwards = [&shape, &trial, change](Matrix& out) {
    trial.call().compute.for_each(out.rows, [&](size_t row) {
      const auto visible = reference::visible_keys(shape, trial.call(), row);
      for (size_t head = 0; head < shape.heads; ++head) {
        change(
            row,
            reference::head_scores(shape, (*trial.inputs[0])[row], *trial.inputs[1], visible, head),
            out[row].subspan(head * shape.value_dim(), shape.value_dim()));
      }
    });
  };
}

}  // namespace lockstep::faults
