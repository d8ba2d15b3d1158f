#include "harness/conversion/slips.hpp"
#include "harness/faults/faults.hpp"

// Faults in reading a quantised checkpoint or an adapter.
namespace lockstep::faults {
namespace {

void suppose_slip(reference::Linear& op, Trial& /*trial*/, const Guess& guess,
                  const Clue& /*clue*/) {
  if (const auto read = slips()[guess.variant].misread(op.weight); !read.empty()) op.weight = read;
}

template <Slip::Kind Kind>
std::vector<Guess> slips_of(const Clue& clue) {
  std::vector<Guess> guesses;
  for (size_t i = 0; i < slips().size(); ++i) {
    if (slips()[i].kind == Kind &&
        !slips()[i].misread(*reference::output_weights(clue.node.op)).empty())
      guesses.push_back({0, i});
  }
  return guesses;
}

// The update counts `guess.value` times.
void scale_update(reference::Linear& op, Trial& /*trial*/, const Guess& guess,
                  const Clue& /*clue*/) {
  const auto update = op.weight.makeup.update;
  if (!update) return;
  const RowRange place = op.weight.place();
  op.weight = reference::computed(
                  update->base.rows, update->base.cols,
                  [update, merged = op.weight.whole(), factor = guess.value](RowRange rows) {
                    Matrix values = update->base.decode(rows);
                    const Matrix all = merged.decode(rows);
                    for (size_t i = 0; i < values.values.size(); ++i)
                      values.values[i] += factor * (all.values[i] - values.values[i]);
                    return values;
                  })
                  .part(place);
  op.weight.makeup.update = update;
}

// 0 is among them, which a fit on a scale of logarithms would never reach.
std::vector<Guess> factors_on_update(const Clue& clue) {
  const auto& update = reference::output_weights(clue.node.op)->makeup.update;
  if (!update) return {};
  const double root = std::sqrt(update->down.rows);
  std::vector<Guess> guesses{{0}, {root}, {1 / root}};
  for (const Guess& guess : geometric(1.0 / 64, 64, 2)) {
    if (guess.value != 1 && std::ranges::count(guesses, guess) == 0) guesses.push_back(guess);
  }
  return guesses;
}

}  // namespace

std::vector<Fault> in_formats() {
  using enum Slip::Kind;
  std::vector<Fault> table = {
      {.name = "scale-dropped",
       .description = "leaves out a scale of quantised weights",
       .advice = "Look at whether the loader reads the scale's tensor, and whether the kernel "
                 "applies it.",
       .shows_at = "a projection",
       .guesses = slips_of<ScaleDropped>},
      {.name = "scale-inverted",
       .description = "takes the reciprocal of a scale of quantised weights",
       .advice = "Despite its name weight_scale_inv multiplies, while weight_global_scale divides.",
       .shows_at = "a projection",
       .guesses = slips_of<ScaleInverted>},
      {.name = "scale-wrong-axis",
       .description = "takes the scales of quantised weights along the wrong axis",
       .advice =
           "GPTQ and AWQ store scales as [groups, out], and the other formats as [out, groups].",
       .shows_at = "a projection",
       .guesses = slips_of<ScaleAxis>},
      {.name = "zero-point-wrong",
       .description = "has the wrong zero point for quantised weights",
       .advice =
           "GPTQ's first format stores each zero point less 1; gptq_v2 and AWQ store it as it is.",
       .shows_at = "a projection",
       .guesses = slips_of<ZeroPoint>},
      {.name = "packing-order",
       .description = "unpacks the levels of quantised weights in the wrong order",
       .advice =
           "Most formats put the first level in a word's lowest bits. AWQ packs 0, 2, 4, 6, 1, 3, "
           "5, 7, and bitsandbytes the high nibble first.",
       .shows_at = "a projection",
       .guesses = slips_of<PackingOrder>},
      {.name = "group-index-ignored",
       .description = "takes a group's inputs to lie together, where g_idx scatters them",
       .advice = "With desc_act, input i has the scale and zero point of group g_idx[i].",
       .shows_at = "a projection",
       .guesses = slips_of<GroupIndex>},
  };
  for (Fault& fault : table) {
    fault.suppose = suppose_in<reference::Linear, suppose_slip>;
    for (const Slip& slip : slips()) fault.variants.push_back(slip.detail);
  }
  table.push_back({.name = "adapter-scale",
                   .description = "weighs an adapter wrongly, or leaves it out",
                   .advice = "LoRA's update counts lora_alpha / r times, or lora_alpha / sqrt(r) "
                             "times with use_rslora.",
                   .shows_at = "a projection",
                   .parameter = {{.name = "factor", .own = [](const Clue&) { return 1.0; }}},
                   .suppose = suppose_in<reference::Linear, scale_update>,
                   .guesses = factors_on_update});
  for (Fault& fault : table) {
    fault.sites = projections;
    fault.needs = Needs::OtherEngine;
    fault.is_a_factor = true;  // where a whole tensor has one scale
  }
  return table;
}

}  // namespace lockstep::faults
