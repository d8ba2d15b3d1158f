// RoPE that turns the wrong pairs, by the wrong frequencies or from the wrong positions.

#include <fmt/format.h>
#include <complex>
#include "harness/causes/generators/generators.hpp"
#include "harness/causes/generators/row_moves.hpp"
#include "reference/ops/rope_frequencies.hpp"

namespace lockstep::generators {
namespace {

using reference::Rope;
using reference::rope_of;

// An imported graph has only the frequencies. Scaling slows some pairs down, so the base is the
// least that any pair suggests.
RopeConfig config_of(const Rope& rope) {
  if (rope.config) return *rope.config;
  const std::vector<double>& own = rope.frequencies;
  const auto pairs = static_cast<double>(own.size());
  double base = 1e30;
  for (size_t pair = 1; pair < own.size(); ++pair)
    base = std::min(base, std::pow(own[0] / own[pair], pairs / static_cast<double>(pair)));
  RopeConfig config{.theta = static_cast<float>(base),
                    .magnitude = static_cast<float>(rope.magnitude)};
  const std::vector<double> plain = reference::rope_frequencies(config, 2 * own.size());
  for (size_t pair = 0; pair < own.size(); ++pair)
    config.divisors.push_back(static_cast<float>(plain[pair] / own[pair]));
  if (std::ranges::all_of(config.divisors, [](float one) { return std::abs(one - 1) < 1e-5; }))
    config.divisors.clear();
  return config;
}

void set_frequencies(Trial& trial, const RopeConfig& config) {
  std::vector<double>& frequencies = rope_of(trial.op)->frequencies;
  frequencies = reference::rope_frequencies(config, 2 * frequencies.size());
}

void add_other_frequencies(Suspect& suspect, const RopeConfig& config) {
  Hypothesis& base = suspect.add_to_fused("rope-theta", "", [config](Trial& trial) {
    RopeConfig other = config;
    other.theta = static_cast<float>(trial.value);
    set_frequencies(trial, other);
  });
  base.own = config.theta;
  base.starts = geometric(100, 1e9, 2.5);
  base.starts.insert(base.starts.begin(), config.theta);

  const auto add_unscaled = [&](const char* what, bool in_frequencies, bool in_magnitude) {
    suspect.add_to_fused("rope-scaling", what, [=](Trial& trial) {
      if (in_frequencies) set_frequencies(trial, {config.theta});
      if (in_magnitude) rope_of(trial.op)->magnitude = 1;
    });
  };
  if (config.magnitude != 1 || config.scaling != RopeScaling::None || !config.divisors.empty())
    add_unscaled("", true, true);
  if (config.magnitude == 1) return;
  add_unscaled("only the magnitude is scaled", true, false);
  add_unscaled("only the frequencies are scaled", false, true);
}

struct AngleRounding {
  const char* what;
  bool position;
  bool frequency;
  bool product;
};

void round_angles(Precision type, const AngleRounding& rounds, const Trial& trial,
                  std::vector<size_t>& unsure, Matrix& out) {
  const Rope& rope = *rope_of(trial.op);
  const auto round_if = [type](bool is_rounded, double x) -> double {
    return is_rounded ? round_to(type, static_cast<float>(x)) : x;
  };
  for (size_t row = out.rows.begin; row < out.rows.end; ++row) {
    const double position = trial.timeline[row].position;
    for (size_t pair = 0; pair < rope.frequencies.size(); ++pair) {
      const auto angle = [&](double error) {
        return round_if(rounds.product,
                        round_if(rounds.position, position) *
                            round_if(rounds.frequency, rope.frequencies[pair] * (1 + error)));
      };
      const auto further = std::polar(1.0, angle(0) - position * rope.frequencies[pair]);
      // An engine's f32 frequency may put the angle on the other side of a tie.
      const bool tied = std::abs(angle(0x1p-21) - angle(-0x1p-21)) > 0x1p-16 * angle(0);
      const auto [a, b] = rope.columns(pair);
      for (size_t head = (row - out.rows.begin) * out.cols, end = head + out.cols; head < end;
           head += rope.head_dim) {
        const auto turned = further * std::complex(out.values[head + a], out.values[head + b]);
        out.values[head + a] = turned.real();
        out.values[head + b] = turned.imag();
        if (tied) unsure.insert(unsure.end(), {head + a, head + b});
      }
    }
  }
}

void add_rounded_angles(Suspect& suspect) {
  static constexpr auto roundings = std::to_array<AngleRounding>(
      {{"the angle is rounded", false, false, true},
       {"the frequencies are rounded", false, true, false},
       {"the positions are rounded", true, false, false},
       {"positions, frequencies and their product are rounded", true, true, true}});
  for (const AngleRounding& rounds : roundings) {
    for (const Precision type : {Precision::Bf16, Precision::F16}) {
      suspect
          .add_to_fused("rope-low-precision", rounds.what,
                        [type, &rounds](Trial& trial) {
                          trial.afterwards = [type, &rounds, &trial](Matrix& out) {
                            round_angles(type, rounds, trial, trial.unsure, out);
                          };
                        })
          .with_value(type == Precision::Bf16 ? 0 : 1);
    }
  }
}

// position_of(timeline, row) is where the engine takes a row to be.
template <typename PositionOf>
Hypothesis& add_moved(Suspect& suspect, std::string_view fault, std::string what,
                      PositionOf position_of) {
  return suspect.add(fault, std::move(what), [position_of](Trial& trial) {
    trial.move_positions([&](size_t row) { return position_of(trial.timeline, row); });
  });
}

// A graph's RoPEs take their positions either themselves or from one node.
bool gives_rope_its_positions(const Suspect& suspect) {
  const auto is_rope = [](const auto& lifted) { return rope_of(lifted.second.op) != nullptr; };
  return rope_of(suspect.node.op) != nullptr || (reference::gives_positions(suspect.node.op) &&
                                                 std::ranges::any_of(suspect.lifted, is_rope));
}

void add_shift(int32_t shift, Suspect& suspect) {
  if (!gives_rope_its_positions(suspect)) return;
  add_moved(
      suspect, "rope-position-offset", "",
      [shift](const Timeline& timeline, size_t row) { return timeline[row].position + shift; })
      .with_value(shift)
      .add_again = std::bind_front(add_shift, shift);
}

// The least-squares shift, if the failing site is RoPE's result or its table. A shift of s turns a
// value into Re(z e^(isf)), so the squared error is a sum of waves in s, two for each pair.
int32_t likeliest_shift(const Suspect& suspect, const Rope& rope) {
  using Complex = std::complex<double>;
  constexpr int32_t farthest = 1 << 16;
  Matrix right = suspect.exact;
  std::span<const size_t> columns;
  if (const auto fused = suspect.lifted.find(suspect.failing_site);
      fused != suspect.lifted.end() && !fused->second.columns.empty()) {
    const Matrix unturned = fused->second.inputs[0].values(right.rows, {});
    right = rope.formula({suspect.timeline, right.rows, {&unturned}});
    columns = fused->second.columns;
  }
  std::vector<double> misfits(2 * farthest + 1);
  for (size_t pair = 0; pair < rope.frequencies.size(); ++pair) {
    const auto [a, b] = rope.columns(pair);
    Complex along;
    Complex squares;
    for (size_t i = 0; i < suspect.actual.cols; ++i) {
      const size_t column = columns.empty() ? i : columns[i];
      const size_t own = column % rope.head_dim;
      for (size_t row = right.rows.begin; (own == a || own == b) && row < right.rows.end; ++row) {
        if (suspect.noise[row][i] == not_judged) continue;
        const Complex z(right[row][column],
                        own == a ? right[row][column - a + b] : -right[row][column - b + a]);
        along += suspect.actual[row][i] * z;
        squares += z * z;
      }
    }
    const Complex step = std::polar(1.0, rope.frequencies[pair]);
    Complex turn = std::polar(1.0, -farthest * rope.frequencies[pair]);
    for (double& misfit : misfits) {
      misfit += ((0.5 * squares * turn - 2.0 * along) * turn).real();
      turn *= step;
    }
  }
  return static_cast<int32_t>(std::ranges::min_element(misfits) - misfits.begin()) - farthest;
}

}  // namespace

void in_rope(Suspect& suspect) {
  const Rope* rope = rope_of(suspect.fused_op(suspect.index));
  if (rope == nullptr) return;
  const bool has_halves = rope->pairing == QkOrder::Halves;
  suspect.add_to_fused("rope-pairing",
                       has_halves ? "neighbours are rotated where halves are meant"
                                  : "halves are rotated where neighbours are meant",
                       [has_halves](Trial& trial) {
                         rope_of(trial.op)->pairing =
                             has_halves ? QkOrder::Interleaved : QkOrder::Halves;
                       });
  add_other_frequencies(suspect, config_of(*rope));
  add_rounded_angles(suspect);
}

void in_positions(Suspect& suspect) {
  if (!gives_rope_its_positions(suspect)) return;
  static constexpr auto start_of_step = [](const Timeline& timeline, size_t row) {
    return timeline[timeline.step_of(row).begin].position;
  };
  add_moved(suspect, "rope-same-position", "", start_of_step);
  add_moved(suspect, "rope-position-restart", "", [](const Timeline& timeline, size_t row) {
    return timeline[row].position - start_of_step(timeline, row);
  });
  if (const Rope* rope = rope_of(suspect.fused_op(suspect.failing_site))) {
    add_shift(likeliest_shift(suspect, *rope), suspect);
  } else {
    for (const int32_t shift : {1, -1}) add_shift(shift, suspect);
  }
  // Where positions are a node, the moves of any input cover these.
  if (rope_of(suspect.node.op) == nullptr) return;
  for (const RowMove& move : row_moves(suspect)) {
    add_moved(suspect, "wrong-input", fmt::format("the position of {}", move.words),
              [move](const Timeline& timeline, size_t row) {
                const auto source = move.source_of(timeline, row);
                return source ? timeline[*source].position : 0;
              });
  }
}

}  // namespace lockstep::generators
