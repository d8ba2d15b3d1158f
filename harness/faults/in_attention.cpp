#include <algorithm>
#include <limits>

#include "harness/faults/key_ranges.hpp"

namespace lockstep::faults {
namespace {

using reference::Attention;
using reference::attention_shape;

void plant_scale(engine::Attention& op, Planting& planting) {
  op.scale = static_cast<float>(planting.value);
}

void plant_no_cap(engine::Op& op, Planting& /*planting*/) {
  if (auto* attention = std::get_if<engine::Attention>(&op)) attention->cap = 0;
  if (auto* product = std::get_if<engine::Linear>(&op)) product->cap = 0;
}

void plant_modulo(engine::Attention& op, Planting& planting) {
  planting.kv_head_of.resize(op.kv_head_of.size());
  for (size_t head = 0; head < op.kv_head_of.size(); ++head)
    planting.kv_head_of[head] = head % (op.keys.front().width / op.head_dim);
  op.kv_head_of = planting.kv_head_of;
}

// Tiling the KV heads gives head h the one at h mod n.
void modulo(Trial& trial, const Guess& /*guess*/, const Clue& /*clue*/) {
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

void plant_no_mask(engine::Attention& op, Planting& planting) {
  for (engine::KeyRange& range : own_ranges(op, planting)) range.end = op.visible.back().end;
}

void no_mask(Attention& /*op*/, Trial& trial, const Guess& /*guess*/, const Clue& /*clue*/) {
  trial.change_mask([&timeline = trial.timeline](size_t row, std::vector<size_t>& keys) {
    for (const size_t mate : timeline.step_mates(row)) {
      if (mate > row) keys.push_back(mate);
    }
  });
}

void plant_mask_from_zero(engine::Attention& op, Planting& planting) {
  const size_t cached = op.visible.front().end - 1;
  for (engine::KeyRange& range : own_ranges(op, planting))
    range = {range.begin - std::min(range.begin, cached), range.end - cached};
}

void mask_from_zero(Attention& op, Trial& trial, const Guess& guess, const Clue& /*clue*/) {
  trial.change_mask([&timeline = trial.timeline, guess, window = op.shape.window](
                        size_t row, std::vector<size_t>& keys) {
    const std::vector<size_t> mates = timeline.step_mates(row);
    if (guess.variant == 1 && mates.size() == 1) return;
    keys = timeline.history(row);
    keys.resize(keys.size() - timeline.depth(mates.front()));
    if (window > 0 && keys.size() > window)
      keys.erase(keys.begin(), keys.end() - static_cast<ptrdiff_t>(window));
  });
}

// A lone row then sees one key, as it does under many other faults.
std::vector<Guess> if_a_chunk_is_cached(const Clue& clue) {
  const Timeline& timeline = clue.timeline;
  for (size_t row = 0; row < timeline.size(); ++row) {
    const auto before = timeline.previous(row);
    const bool goes_on = before && timeline[*before].step != timeline[row].step;
    if (goes_on && timeline.step_mates(row).size() > 1) return {{0, 0}, {0, 1}};
  }
  return {};
}

void plant_no_window(engine::Attention& op, Planting& planting) {
  for (engine::KeyRange& range : own_ranges(op, planting)) range.begin = 0;
}

void no_window(Attention& op, Trial& /*trial*/, const Guess& /*guess*/, const Clue& /*clue*/) {
  op.shape.window = 0;
}

// What is left of a head whose scores go through exp() as they are: all of it (1), nothing (0) if
// only their sum overflows, or NaN.
double surviving_share(std::span<const double> scores, Precision type) {
  float total = 0;
  for (const double score : scores) {
    const float term = round_to(type, std::exp(static_cast<float>(score)));
    if (std::isinf(term)) return NAN;
    total += term;
  }
  if (total == 0) return NAN;
  return std::isinf(round_to(type, total)) ? 0 : 1;
}

void scale_by(double share, std::span<double> values) {
  for (double& value : values) value *= share;
}

void plant_unshifted(engine::Attention& op, Planting& planting) {
  const size_t heads = op.kv_head_of.size();
  std::shared_ptr<float> memory;
  if (op.scores.count == 0) {
    const size_t width = heads * op.visible.back().end;
    memory = planting.backend.allocate(op.out.count * width);
    op.scores = {memory.get(), op.out.count, width};
  }
  planting.afterwards = [&planting, op, heads, memory] {
    const Matrix scores = planting.read(op.scores);
    for (const engine::Rows spoilt : {op.out, op.probs}) {
      Matrix values = planting.read(spoilt);
      for (size_t cell = 0; cell < spoilt.count * heads; ++cell) {
        const auto [begin, end] = op.visible[cell / heads];
        const auto own =
            std::span(scores.values).subspan(cell * (scores.cols / heads) + begin, end - begin);
        scale_by(
            surviving_share(own, Precision::F32),
            std::span(values.values).subspan(cell * (values.cols / heads), values.cols / heads));
      }
      planting.write(spoilt, values);
    }
  };
}

void unshifted(Attention& op, Trial& trial, const Guess& guess, const Clue& /*clue*/) {
  const Precision type = guess.variant == 0 ? Precision::F32 : Precision::F16;
  then_by_head(op.shape, trial,
               [type](size_t /*row*/, std::span<const double> scores, std::span<double> y) {
                 scale_by(surviving_share(scores, type), y);
               });
}

}  // namespace

std::vector<Fault> in_attention() {
  return {
      {.name = "attn-scale",
       .description = "scales the scores by another factor",
       .advice = "Look for a scale that is left out, applied twice, or taken from the hidden size.",
       .shows_at = "attention",
       .sites = in_scores,
       .parameter = {{.name = "scale", .usual = 1}},
       .plant = plant_in<engine::Attention, plant_scale>},
      {.name = "softcap-missing",
       .description = "leaves out the soft cap",
       .advice = "Look at whether the kernel takes a cap at all; many fused ones do not.",
       .shows_at = "attention, logits",
       .sites = {SiteKind::AttnScores, SiteKind::AttnContext, SiteKind::Logits},
       .plant = plant_no_cap},
      {.name = "gqa-mapping",
       .description = "gives head h the KV head h mod n, where h / group is meant",
       .advice = "Look at how KV heads are repeated: each in turn, not the whole set.",
       .shows_at = "attention",
       .sites = in_scores,
       .plant = plant_in<engine::Attention, plant_modulo>,
       .suppose = modulo},
      {.name = "mask-missing",
       .description = "lets a row see the later rows of its step",
       .advice = "Look at whether prefill gets a causal mask.",
       .shows_at = "attention",
       .sites = in_probs,
       .plant = plant_in<engine::Attention, plant_no_mask>,
       .suppose = suppose_in<Attention, no_mask>},
      {.name = "mask-offset",
       .description = "builds the causal mask as if the cache were empty",
       .advice = "Shift the mask's diagonal by the cached tokens; PyTorch's is_causal does not.",
       .shows_at = "attention",
       .sites = in_scores,
       .plant = plant_in<engine::Attention, plant_mask_from_zero>,
       .suppose = suppose_in<Attention, mask_from_zero>,
       .guesses = if_a_chunk_is_cached,
       .variants = {"", "single rows are spared"}},
      {.name = "window-ignored",
       .description = "attends past the sliding window",
       .advice = "Look at whether the loader reads sliding_window, and at which layers have it.",
       .shows_at = "attention",
       .sites = in_probs,
       .plant = plant_in<engine::Attention, plant_no_window>,
       .suppose = suppose_in<Attention, no_window>},
      {.name = "softmax-unstable",
       .description = "does not subtract the highest score, and overflows",
       .advice = "Subtract each row's highest score before exp().",
       .shows_at = "attention",
       .sites = in_probs,
       .plant = plant_in<engine::Attention, plant_unshifted>,
       .suppose = suppose_in<Attention, unshifted>,
       .variants = {"exp() overflows f32", "exp() overflows f16"}},
  };
}

}  // namespace lockstep::faults
