#include "harness/faults/faults.hpp"

#include <algorithm>
#include <cmath>

#include "reference/dequantize.hpp"

namespace lockstep {
namespace {

using namespace engine;

template <typename Target, void (*Change)(Target&, Planting&)>
void on(Op& op, Planting& planting) {
  if (auto* target = std::get_if<Target>(&op)) Change(*target, planting);
}

void embed_scale(Embed& op, Planting& planting) { op.scale = static_cast<float>(planting.value); }

void norm_eps(RmsNorm& op, Planting& planting) { op.eps = static_cast<float>(planting.value); }

void norm_gain_offset(RmsNorm& op, Planting& /*planting*/) { op.gain_offset = 1 - op.gain_offset; }

void bias_dropped(Linear& op, Planting& /*planting*/) { op.bias = {}; }

void softcap_missing(Op& op, Planting& /*planting*/) {
  if (auto* attention = std::get_if<Attention>(&op)) attention->cap = 0;
  if (auto* linear = std::get_if<Linear>(&op)) linear->cap = 0;
}

void weight_transposed(Linear& op, Planting& planting) {
  const Weight weight = op.weight;
  std::vector<float>& misread = planting.weights[weight.data];
  if (misread.empty()) {
    misread.resize(weight.rows * weight.cols);
    size_t index = 0;  // in the stored buffer, which is taken for [in, out]
    for (size_t row = 0; row < weight.rows; ++row) {
      for (const double value : reference::dequantize_row(weight, row)) {
        misread[index % weight.rows * weight.cols + index / weight.rows] =
            static_cast<float>(value);
        ++index;
      }
    }
  }
  op.weight = {WeightType::F32, weight.rows, weight.cols, std::as_bytes(std::span(misread)).data()};
}

template <typename Move>
void move_positions(Rope& op, Planting& planting, const Move& move) {
  planting.positions.resize(op.positions.size());
  std::ranges::transform(op.positions, planting.positions.begin(), move);
  op.positions = planting.positions;
}

void rope_same_position(Rope& op, Planting& planting) {
  move_positions(op, planting, [&](int32_t) { return op.positions[0]; });
}

void rope_position_restart(Rope& op, Planting& planting) {
  move_positions(op, planting, [&](int32_t position) { return position - op.positions[0]; });
}

void rope_position_offset(Rope& op, Planting& planting) {
  move_positions(op, planting,
                 [&](int32_t position) { return position + static_cast<int32_t>(planting.value); });
}

void rope_pairing(Rope& op, Planting& /*planting*/) {
  op.pairing = op.pairing == QkOrder::Halves ? QkOrder::Interleaved : QkOrder::Halves;
}

void attn_scale(Attention& op, Planting& planting) {
  op.scale = static_cast<float>(planting.value);
}

void gqa_mapping(Attention& op, Planting& planting) {
  planting.kv_head_of.resize(op.kv_head_of.size());
  for (size_t head = 0; head < op.kv_head_of.size(); ++head) {
    planting.kv_head_of[head] = head % (op.keys.front().width / op.head_dim);
  }
  op.kv_head_of = planting.kv_head_of;
}

std::vector<KeyRange>& own_ranges(Attention& op, Planting& planting) {
  planting.visible.assign(op.visible.begin(), op.visible.end());
  op.visible = planting.visible;
  return planting.visible;
}

void mask_missing(Attention& op, Planting& planting) {
  for (KeyRange& range : own_ranges(op, planting)) range.end = op.visible.back().end;
}

void window_ignored(Attention& op, Planting& planting) {
  for (KeyRange& range : own_ranges(op, planting)) range.begin = 0;
}

// The causal mask hides the slots past the end from every row of a step but the last.
void cache_overread(Attention& op, Planting& planting) {
  size_t& end = own_ranges(op, planting).back().end;
  end = std::min(end + static_cast<size_t>(planting.value), op.keys.back().end());
}

void cache_stride(Store& op, Planting& /*planting*/) { op.stride = info(op.page.type).block_bytes; }

// A reset that leaves the cache's length alone: new rows go after the old ones, and see them.
void cache_stale(Op& op, Planting& planting) {
  if (auto* store = std::get_if<Store>(&op)) {
    auto& [written, kept] = planting.caches[store->page.data];
    if (store->slot == 0) kept = written;
    store->slot = std::min(store->slot + kept, store->page.slots - store->in.count);
    written = store->slot + store->in.count;
  } else if (auto* attention = std::get_if<Attention>(&op)) {
    const CachePage& page = attention->keys.front();
    for (KeyRange& range : own_ranges(*attention, planting)) {
      range.end = std::min(range.end + planting.caches[page.data].kept, page.end());
    }
  }
}

void leave_op(Op& /*op*/, Planting& /*planting*/) {}

void repeat_token(RowInfo& row, const RowInfo& previous, int32_t position) {
  if (row.position == position) row.token = previous.token;
}

void skip_position(RowInfo& row, const RowInfo& /*previous*/, int32_t position) {
  if (row.position >= position) ++row.position;
}

void rotate_past_gap(Rope& op, Planting& planting) {
  move_positions(op, planting,
                 [&](int32_t position) { return position + (position >= planting.value ? 1 : 0); });
}

void cache_k_as_v(Attention& op, Planting& /*planting*/) { op.values = op.keys; }

void gate_up_swapped(GatedActivation& op, Planting& /*planting*/) { std::swap(op.gate, op.up); }

std::vector<Fault> list_faults() {
  using S = SiteKind;
  const std::vector norms = {S::AttnNorm, S::QNorm,       S::KNorm,    S::AttnPostNorm,
                             S::FfnNorm,  S::FfnPostNorm, S::FinalNorm};
  const std::vector projections = {S::QProj,   S::KProj, S::VProj,   S::OProj,
                                   S::FfnGate, S::FfnUp, S::FfnDown, S::Logits};
  const std::vector rope = {S::QRope, S::KRope};
  const std::vector attention = {S::AttnScores, S::AttnContext};
  const std::vector masking = {S::AttnProbs, S::AttnContext};
  return {
      {.name = "token-repeated",
       .description = "feeds the previous token again at position VALUE",
       .sites = {},
       .plant = leave_op,
       .default_value = 2,
       .counts = true,
       .misfeed = repeat_token},
      {.name = "positions-gap",
       .description = "skips position VALUE",
       .sites = {},
       .plant = on<Rope, rotate_past_gap>,
       .default_value = 2,
       .counts = true,
       .misfeed = skip_position},
      {"embed-scale", "multiplies the embedding by VALUE", {S::Embed}, on<Embed, embed_scale>, 2},
      {"norm-eps", "normalises with VALUE as epsilon", norms, on<RmsNorm, norm_eps>, 1e-3},
      {"norm-gain-offset", "multiplies by 1 + gain where the gain is meant, or the reverse", norms,
       on<RmsNorm, norm_gain_offset>},
      {"bias-dropped", "forgets the bias", projections, on<Linear, bias_dropped>},
      {"softcap-missing",
       "leaves out the soft cap",
       {S::AttnScores, S::AttnContext, S::Logits},
       softcap_missing},
      {.name = "weight-transposed",
       .description = "reads an [out, in] matrix as [in, out]",
       .sites = projections,
       .plant = on<Linear, weight_transposed>,
       .first_site_only = true},
      {"rope-pairing", "rotates neighbours where halves are meant, or the reverse", rope,
       on<Rope, rope_pairing>},
      {"rope-same-position", "gives every row of a step the first row's position", rope,
       on<Rope, rope_same_position>},
      {"rope-position-restart", "counts each step's positions from 0", rope,
       on<Rope, rope_position_restart>},
      {"rope-position-offset", "adds VALUE to the positions", rope, on<Rope, rope_position_offset>,
       1, true},
      {"attn-scale", "multiplies scores by VALUE instead of the model's factor", attention,
       on<Attention, attn_scale>, 1},
      {"gqa-mapping", "gives head h the KV head h mod n", attention, on<Attention, gqa_mapping>},
      {"mask-missing", "lets a row see the later rows of its step", masking,
       on<Attention, mask_missing>},
      {"window-ignored", "attends past the sliding window", masking, on<Attention, window_ignored>},
      {"cache-overread", "attends to VALUE zeroed slots past the end", masking,
       on<Attention, cache_overread>, 4, true},
      {"cache-stride", "advances the cache by one element instead of one row", attention,
       on<Store, cache_stride>},
      {"cache-stale", "still sees the rows from before a reset", {}, cache_stale},
      {"cache-k-as-v",
       "reads keys where values are meant",
       {S::AttnContext},
       on<Attention, cache_k_as_v>},
      {"gate-up-swapped",
       "activates the wrong branch",
       {S::FfnAct},
       on<GatedActivation, gate_up_swapped>},
  };
}

}  // namespace

const std::vector<Fault>& fault_table() {
  static const std::vector<Fault> table = list_faults();
  return table;
}

}  // namespace lockstep
