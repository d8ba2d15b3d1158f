// Planting faults in RoPE, attention and the cache.

#include "engine/rope.hpp"
#include "harness/causes/narrow_types.hpp"
#include "harness/inject/planting.hpp"

namespace lockstep {
namespace {

const RopeConfig& rope_config_of(const Model& model, int layer) {
  const ModelConfig& config = model.config();
  return config.window_of(layer) > 0 && config.window_rope ? *config.window_rope : config.rope;
}

void plant_config(engine::Rope& op, Planting& planting, const RopeConfig& rope) {
  planting.frequencies = engine::make_rotation(rope, op.frequencies.size()).frequencies;
  op.frequencies = planting.frequencies;
  op.magnitude = rope.magnitude;
}

void plant_base(engine::Rope& op, Planting& planting) {
  RopeConfig rope = rope_config_of(planting.model, planting.site.layer);
  rope.theta = static_cast<float>(planting.value);
  plant_config(op, planting, rope);
}

void plant_unscaled(engine::Rope& op, Planting& planting) {
  plant_config(op, planting, {rope_config_of(planting.model, planting.site.layer).theta});
}

void plant_pairing(engine::Rope& op, Planting& /*planting*/) {
  op.pairing = op.pairing == QkOrder::Halves ? QkOrder::Interleaved : QkOrder::Halves;
}

// From a row's own position and that of its step's first row.
using Move = int32_t (*)(int32_t own, int32_t first, int32_t value);

template <Move Moved>
void plant_moved(engine::Op& op, Planting& planting) {
  auto* rope = std::get_if<engine::Rope>(&op);
  if (rope == nullptr) return;
  planting.positions.clear();
  for (const int32_t own : rope->positions)
    planting.positions.push_back(
        Moved(own, rope->positions[0], static_cast<int32_t>(planting.value)));
  rope->positions = planting.positions;
}

int32_t of_first_row(int32_t /*own*/, int32_t first, int32_t /*value*/) { return first; }
int32_t within_step(int32_t own, int32_t first, int32_t /*value*/) { return own - first; }
int32_t shifted(int32_t own, int32_t /*first*/, int32_t value) { return own + value; }
int32_t past_a_gap(int32_t own, int32_t /*first*/, int32_t gap) {
  return own + (own >= gap ? 1 : 0);
}

void skip_position(const Feeding& feeding) {
  feeding.row.position = past_a_gap(feeding.row.position, 0, feeding.value);
}

// A row's angles, given as the frequencies of position 1.
void plant_rounded_angle(engine::Rope& op, Planting& planting) {
  constexpr int32_t one = 1;
  const Precision type = planting.value == 0 ? Precision::Bf16 : Precision::F16;
  for (size_t row = 0; row < op.out.count; ++row) {
    planting.frequencies.clear();
    for (const double frequency : op.frequencies)
      planting.frequencies.push_back(
          round_to(type, static_cast<float>(op.positions[row] * frequency)));
    planting.backend.run(planting.site, engine::Rope{op.in.slice(row, 1),
                                                     {&one, 1},
                                                     planting.frequencies,
                                                     op.head_dim,
                                                     op.pairing,
                                                     op.out.slice(row, 1),
                                                     op.magnitude});
  }
  op.in.count = op.out.count = 0;
}

// The op's ranges, for changing.
std::vector<engine::KeyRange>& own_ranges(engine::Attention& op, Planting& planting) {
  planting.visible.assign(op.visible.begin(), op.visible.end());
  op.visible = planting.visible;
  return planting.visible;
}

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

void plant_no_mask(engine::Attention& op, Planting& planting) {
  for (engine::KeyRange& range : own_ranges(op, planting)) range.end = op.visible.back().end;
}

void plant_mask_from_zero(engine::Attention& op, Planting& planting) {
  const size_t cached = op.visible.front().end - 1;
  for (engine::KeyRange& range : own_ranges(op, planting))
    range = {range.begin - std::min(range.begin, cached), range.end - cached};
}

void plant_no_window(engine::Attention& op, Planting& planting) {
  for (engine::KeyRange& range : own_ranges(op, planting)) range.begin = 0;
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
        const double share = surviving_share(own, Precision::F32);
        for (double& value :
             std::span(values.values).subspan(cell * (values.cols / heads), values.cols / heads))
          value *= share;
      }
      planting.write(spoilt, values);
    }
  };
}

// The causal mask hides the slots past the end from every row of a step but the last.
void plant_overread(engine::Attention& op, Planting& planting) {
  size_t& end = own_ranges(op, planting).back().end;
  end = std::min(end + static_cast<size_t>(planting.value), op.keys.back().end());
}

void plant_stride(engine::Store& op, Planting& /*planting*/) {
  op.stride = info(op.page.type).block_bytes;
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

void plant_keys_as_values(engine::Attention& op, Planting& /*planting*/) { op.values = op.keys; }

}  // namespace

std::span<const Planter> planters_in_attention() {
  using engine::Attention;
  using engine::Rope;
  static constexpr auto planters = std::to_array<Planter>({
      {.name = "positions-gap", .plant = plant_moved<past_a_gap>, .misfeed = skip_position},
      {"rope-pairing", plant_in<Rope, plant_pairing>},
      {"rope-theta", plant_in<Rope, plant_base>},
      {"rope-scaling", plant_in<Rope, plant_unscaled>},
      {"rope-same-position", plant_moved<of_first_row>},
      {"rope-position-restart", plant_moved<within_step>},
      {"rope-position-offset", plant_moved<shifted>},
      {"rope-low-precision", plant_in<Rope, plant_rounded_angle>},
      {"attn-scale", plant_in<Attention, plant_scale>},
      {"softcap-missing", plant_no_cap},
      {"gqa-mapping", plant_in<Attention, plant_modulo>},
      {"mask-missing", plant_in<Attention, plant_no_mask>},
      {"mask-offset", plant_in<Attention, plant_mask_from_zero>},
      {"window-ignored", plant_in<Attention, plant_no_window>},
      {"softmax-unstable", plant_in<Attention, plant_unshifted>},
      {"cache-overread", plant_in<Attention, plant_overread>, false, Needs::SpareSlots},
      {"cache-stride", plant_in<engine::Store, plant_stride>},
      {"cache-stale", plant_stale, false, Needs::Reset},
      {"cache-k-as-v", plant_in<Attention, plant_keys_as_values>},
  });
  return planters;
}

}  // namespace lockstep
