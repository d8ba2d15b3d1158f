#include <algorithm>
#include <complex>

#include "engine/rope.hpp"
#include "harness/faults/faults.hpp"
#include "reference/families/rope_frequencies.hpp"

namespace lockstep::faults {
namespace {

const RopeConfig& rope_of(const Model& model, int layer) {
  const ModelConfig& config = model.config();
  return config.window_of(layer) > 0 && config.window_rope ? *config.window_rope : config.rope;
}

void plant_config(engine::Rope& op, Planting& planting, const RopeConfig& rope) {
  planting.frequencies = engine::make_rotation(rope, op.frequencies.size()).frequencies;
  op.frequencies = planting.frequencies;
  op.magnitude = rope.magnitude;
}

RopeConfig with_base(RopeConfig rope, double theta) {
  rope.theta = static_cast<float>(theta);
  return rope;
}

void plant_base(engine::Rope& op, Planting& planting) {
  plant_config(op, planting,
               with_base(rope_of(planting.model, planting.site.layer), planting.value));
}

void base(reference::Rope& op, Trial& trial, const Guess& guess, const Clue& clue) {
  op.frequencies = reference::rope_frequencies(
      with_base(rope_of(*clue.model, trial.site.layer), guess.value), 2 * op.frequencies.size());
}

void plant_unscaled(engine::Rope& op, Planting& planting) {
  plant_config(op, planting, {rope_of(planting.model, planting.site.layer).theta});
}

void unscaled(reference::Rope& op, Trial& trial, const Guess& guess, const Clue& clue) {
  if (guess.variant != 1) op.magnitude = 1;
  if (guess.variant == 2) return;
  op.frequencies = reference::rope_frequencies({rope_of(*clue.model, trial.site.layer).theta},
                                               2 * op.frequencies.size());
}

std::vector<Guess> parts_of_scaling(const Clue& clue) {
  const RopeConfig& rope = rope_of(*clue.model, clue.node.site.layer);
  if (rope.magnitude != 1) return {{0, 0}, {0, 1}, {0, 2}};
  return std::vector<Guess>(rope.scaling != RopeScaling::None || !rope.divisors.empty() ? 1 : 0);
}

QkOrder other(QkOrder order) {
  return order == QkOrder::Halves ? QkOrder::Interleaved : QkOrder::Halves;
}

void plant_pairing(engine::Rope& op, Planting& /*planting*/) { op.pairing = other(op.pairing); }

void pairing(reference::Rope& op, Trial& /*trial*/, const Guess& /*guess*/, const Clue& /*clue*/) {
  op.pairing = other(op.pairing);
}

std::vector<Guess> other_pairing(const Clue& clue) {
  return {{0, clue.model->qk_order() == QkOrder::Halves ? 0U : 1U}};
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

template <Move Moved>
void suppose_moved(Trial& trial, const Guess& guess, const Clue& /*clue*/) {
  const Timeline& timeline = trial.timeline;
  trial.move_positions([&](size_t row) {
    return Moved(timeline[row].position, timeline[timeline.step_of(row).begin].position,
                 static_cast<int32_t>(guess.value));
  });
}

int32_t of_first_row(int32_t /*own*/, int32_t first, int32_t /*value*/) { return first; }
int32_t within_step(int32_t own, int32_t first, int32_t /*value*/) { return own - first; }
int32_t shifted(int32_t own, int32_t /*first*/, int32_t value) { return own + value; }

// The shift that best accounts for how far each pair has turned from where it should be.
std::vector<Guess> likely_shift(const Clue& clue) {
  if (clue.exact == nullptr) return {{1}, {-1}};
  const auto& op = std::get<reference::Rope>(clue.node.op);
  constexpr int farthest = 1 << 16;
  std::vector<double> agreement(2 * farthest + 1);
  for (size_t pair = 0; pair < op.frequencies.size(); ++pair) {
    const auto [a, b] = op.columns(pair);
    std::complex<double> turn;
    for (size_t head = 0; head < clue.actual.values.size(); head += op.head_dim) {
      if (clue.noise.values[head + a] == not_judged && clue.noise.values[head + b] == not_judged)
        continue;
      turn += std::complex(clue.actual.values[head + a], clue.actual.values[head + b]) *
              std::complex(clue.exact->values[head + a], -clue.exact->values[head + b]);
    }
    const std::complex<double> back = std::polar(1.0, -op.frequencies[pair]);
    turn *= std::polar(1.0, farthest * op.frequencies[pair]);
    for (double& sum : agreement) {
      sum += turn.real();
      turn *= back;
    }
  }
  return {
      {static_cast<double>(std::ranges::max_element(agreement) - agreement.begin() - farthest)}};
}

Precision angle_type(double choice) { return choice == 0 ? Precision::Bf16 : Precision::F16; }

double rounded_angle(Precision type, size_t variant, double position, double frequency) {
  const auto round = [&](double x) -> double { return round_to(type, static_cast<float>(x)); };
  if (variant == 1) return position * round(frequency);
  if (variant == 2) return round(position) * frequency;
  return round(variant == 0 ? position * frequency : round(position) * round(frequency));
}

// A row's angles, given as the frequencies of position 1.
void plant_rounded_angle(engine::Rope& op, Planting& planting) {
  constexpr int32_t one = 1;
  for (size_t row = 0; row < op.out.count; ++row) {
    planting.frequencies.clear();
    for (const double frequency : op.frequencies)
      planting.frequencies.push_back(
          rounded_angle(angle_type(planting.value), 0, op.positions[row], frequency));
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

void suppose_rounded_angle(reference::Rope& op, Trial& trial, const Guess& guess,
                           const Clue& /*clue*/) {
  trial.afterwards = [&op, &trial, guess](Matrix& out) {
    for (size_t row = out.rows.begin; row < out.rows.end; ++row) {
      const double position = trial.timeline[row].position;
      for (size_t pair = 0; pair < op.frequencies.size(); ++pair) {
        const auto angle = [&](double error) {
          return rounded_angle(angle_type(guess.value), guess.variant, position,
                               op.frequencies[pair] * (1 + error));
        };
        const auto further = std::polar(1.0, angle(0) - position * op.frequencies[pair]);
        // An engine's f32 frequency may put the angle on the other side of a tie.
        const bool tied = std::abs(angle(0x1p-21) - angle(-0x1p-21)) > 0x1p-16 * angle(0);
        const auto [a, b] = op.columns(pair);
        for (size_t head = (row - out.rows.begin) * out.cols, end = head + out.cols; head < end;
             head += op.head_dim) {
          const auto turned = further * std::complex(out.values[head + a], out.values[head + b]);
          out.values[head + a] = turned.real();
          out.values[head + b] = turned.imag();
          if (tied) trial.unsure.insert(trial.unsure.end(), {head + a, head + b});
        }
      }
    }
  };
}

std::vector<Guess> ways_to_round(const Clue& /*clue*/) {
  std::vector<Guess> guesses;
  for (size_t variant = 0; variant < 4; ++variant)
    guesses.insert(guesses.end(), {{0, variant}, {1, variant}});
  return guesses;
}

}  // namespace

std::vector<Fault> in_rope() {
  const std::vector sites = {SiteKind::QRope, SiteKind::KRope};
  return {
      {.name = "rope-pairing",
       .description = "rotates the wrong pairs",
       .advice = "Llama's GGUF files reorder Q and K so that neighbours pair up; Hugging Face "
                 "weights pair halves.",
       .shows_at = "RoPE",
       .sites = sites,
       .plant = plant_in<engine::Rope, plant_pairing>,
       .suppose = suppose_in<reference::Rope, pairing>,
       .guesses = other_pairing,
       .variants = {"neighbours are rotated where halves are meant",
                    "halves are rotated where neighbours are meant"}},
      {.name = "rope-theta",
       .description = "uses another RoPE base",
       .advice = "Look for a default of 10000 that stands in for the model's rope_theta.",
       .shows_at = "RoPE",
       .sites = sites,
       .parameter = {{.name = "RoPE base",
                      .usual = 50000,
                      .lowest = 2,
                      .is_fitted = true,
                      .own = [](const Clue& clue) -> double {
                        return rope_of(*clue.model, clue.node.site.layer).theta;
                      }}},
       .plant = plant_in<engine::Rope, plant_base>,
       .suppose = suppose_in<reference::Rope, base>,
       .guesses = [](const Clue&) { return geometric(100, 1e9, 2.5); }},
      {.name = "rope-scaling",
       .description = "ignores the model's frequency scaling",
       .advice = "Look at whether the loader reads rope_scaling, or GGUF's rope_freqs tensor.",
       .shows_at = "RoPE",
       .sites = sites,
       .plant = plant_in<engine::Rope, plant_unscaled>,
       .suppose = suppose_in<reference::Rope, unscaled>,
       .guesses = parts_of_scaling,
       .variants = {"", "only the magnitude is scaled", "only the frequencies are scaled"}},
      {.name = "rope-same-position",
       .description = "gives every row of a step the first row's position",
       .advice =
           "Look for a decode kernel that is used for prefill without adding the row's index.",
       .shows_at = "RoPE",
       .sites = sites,
       .plant = plant_moved<of_first_row>,
       .suppose = suppose_moved<of_first_row>},
      {.name = "rope-position-restart",
       .description = "counts each step's positions from 0",
       .advice = "Look at whether the number of cached tokens is added to the positions.",
       .shows_at = "RoPE",
       .sites = sites,
       .plant = plant_moved<within_step>,
       .suppose = suppose_moved<within_step>},
      {.name = "rope-position-offset",
       .description = "shifts the positions by a constant",
       .advice = "Look for a position that counts from 1, or that counts padding.",
       .shows_at = "RoPE",
       .sites = sites,
       .parameter = {{"offset", Parameter::Kind::Count, 1}},
       .plant = plant_moved<shifted>,
       .suppose = suppose_moved<shifted>,
       .guesses = likely_shift},
      {.name = "rope-low-precision",
       .description = "rounds the angle to 16 bits",
       .advice =
           "Keep positions and frequencies in f32; casting a whole model rounds its inv_freq too.",
       .shows_at = "RoPE",
       .sites = sites,
       .parameter = {{.name = "type",
                      .kind = Parameter::Kind::Choice,
                      .usual = 0,
                      .choices = {"bf16", "f16"}}},
       .plant = plant_in<engine::Rope, plant_rounded_angle>,
       .suppose = suppose_in<reference::Rope, suppose_rounded_angle>,
       .guesses = ways_to_round,
       .variants = {"the angle is rounded", "the frequencies are rounded",
                    "the positions are rounded",
                    "positions, frequencies and their product are rounded"}},
  };
}

}  // namespace lockstep::faults
