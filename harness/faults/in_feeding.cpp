#include "harness/faults/faults.hpp"

// Faults in the ids and positions. They are named by comparing integers, so none has a `suppose`.
namespace lockstep::faults {
namespace {

void repeat_token(const Feeding& feeding) {
  if (feeding.row.position == feeding.value) feeding.row.token = feeding.previous;
}

void drop_first(const Feeding& feeding) { feeding.row.token = feeding.next; }

void double_first(const Feeding& feeding) {
  if (feeding.row.position > 0) feeding.row.token = feeding.previous;
}

void skip_position(const Feeding& feeding) {
  if (feeding.row.position >= feeding.value) ++feeding.row.position;
}

void rotate_past_gap(engine::Rope& op, Planting& planting) {
  planting.positions.assign(op.positions.begin(), op.positions.end());
  for (int32_t& position : planting.positions) position += position >= planting.value ? 1 : 0;
  op.positions = planting.positions;
}

}  // namespace

std::vector<Fault> in_feeding() {
  const Parameter position{"position", Parameter::Kind::Count, 2, 1};
  return {
      {.name = "token-repeated",
       .description = "feeds the previous token again",
       .advice = "Look at how the input buffer is refilled between forward calls.",
       .shows_at = "tokens",
       .parameter = position,
       .misfeed = repeat_token},
      {.name = "bos-missing",
       .description = "leaves out the BOS token",
       .advice = "Look at the tokenizer's option to add special tokens.",
       .shows_at = "tokens",
       .misfeed = drop_first,
       .needs = Needs::Bos},
      {.name = "bos-doubled",
       .description = "feeds the BOS token twice",
       .advice = "Look for a chat template and a tokenizer that both add it.",
       .shows_at = "tokens",
       .misfeed = double_first,
       .needs = Needs::Bos},
      {.name = "sampled-wrong-row",
       .description = "samples from another row of the logits than the last",
       .advice = "Look at the offset into the logits after a call of several rows.",
       .shows_at = "tokens",
       .needs = Needs::Samples},
      {.name = "sampled-impossible",
       .description = "samples an id that its settings exclude",
       .advice = "Look at which row of the logits the sampler reads, at how sorted places become "
                 "ids again, and at the order of its cuts.",
       .shows_at = "tokens",
       .needs = Needs::OtherEngine},
      {.name = "token-not-fed",
       .description = "feeds another id than the one that it chose",
       .advice = "Look at how chosen ids go back to their sequences when a batch is reordered.",
       .shows_at = "tokens",
       .needs = Needs::OtherEngine},
      {.name = "positions-gap",
       .description = "skips or repeats a position",
       .advice = "Look at the counter of past tokens; if this was a reset, record a rewind.",
       .shows_at = "positions",
       .parameter = position,
       .plant = plant_in<engine::Rope, rotate_past_gap>,
       .misfeed = skip_position},
  };
}

}  // namespace lockstep::faults
