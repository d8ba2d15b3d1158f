#pragma once

#include <cmath>
#include <optional>
#include <vector>

#include "harness/faults/planting.hpp"
#include "harness/replay/trial.hpp"

namespace lockstep {

// What a diagnosis knows of an op that it suspects.
struct Clue {
  const Model* model;  // null unless it is of a built-in family
  const reference::Graph& graph;
  const reference::Node& node;
  const Timeline& timeline;
  const Numerics& numerics;
  const Matrix& actual;  // some rows of the failing site
  // The right values of those rows if the site is the op's own, and null for an op before it.
  const Matrix* exact;
  // Of `actual`. It is not_judged where a value may not be used to choose an explanation.
  const Matrix& noise;
  // The values of an earlier site, for the rows that are being computed.
  std::function<Matrix(Site, RowRange)> read;
  std::function<Matrix(RowRange)> compute;  // what the op gives without any fault
  bool inputs_are_recorded = false;
};

// One way in which a fault may have happened.
struct Guess {
  double value = 0;
  size_t variant = 0;
  bool only_noisier = false;  // it predicts no other values, only more noise

  bool operator==(const Guess&) const = default;
};

struct Parameter {
  enum class Kind { Real, Count, Choice };

  std::string_view name;
  Kind kind = Kind::Real;
  // What --inject plants if it is given no value. Without one, the fault picks its own.
  std::optional<double> usual = {};
  double lowest = -INFINITY;
  std::vector<std::string_view> choices = {};  // the value is an index
  bool is_fitted = false;                      // the guesses are only places to start from
  double (*own)(const Clue&) = nullptr;        // the model's value

  std::string text_of(double value) const;
};

// What a run must be given for a planted fault to show.
enum class Needs { Nothing, Reset, SpareSlots, Bos, Samples, Experts, OtherEngine };

// One row serves --inject, diagnosis and `lockstep faults`.
struct Fault {
  std::string_view name;
  std::string_view description;  // "The engine ..."
  std::string_view advice;       // where to look
  std::string_view shows_at;
  std::vector<SiteKind> sites = {};  // the roles in which it is planted and looked for
  std::optional<Parameter> parameter = {};

  void (*plant)(engine::Op& op, Planting& planting) = nullptr;
  void (*misfeed)(const Feeding& feeding) = nullptr;
  bool first_site_only = false;  // it is planted at the first of `sites`, unless one is named
  Needs needs = Needs::Nothing;

  // Changes the reference's op likewise. It shares no code with a backend's kernels. A fault
  // without one is read from the integers, or is a name for one of the changes in harness/changes.
  void (*suppose)(Trial& trial, const Guess& guess, const Clue& clue) = nullptr;
  std::vector<Guess> (*guesses)(const Clue& clue) = nullptr;  // by default, each variant
  std::vector<std::string_view> variants = {};                // in words, if there are several
  bool is_a_factor = false;  // one that the model's settings give, and so no stray one
  std::string (*advice_for)(const Guess& guess) = nullptr;  // in place of `advice`
  bool is_general = false;  // it gives way to a particular fault that explains as much
};

// In the order in which they show in a forward pass.
const std::vector<Fault>& fault_table();
const Fault& fault_named(std::string_view name);

// The parts of the table, and what they share.
namespace faults {

inline const std::vector norms = {SiteKind::AttnNorm,     SiteKind::QNorm,   SiteKind::KNorm,
                                  SiteKind::AttnPostNorm, SiteKind::FfnNorm, SiteKind::FfnPostNorm,
                                  SiteKind::FinalNorm};
inline const std::vector projections = {SiteKind::QProj,   SiteKind::KProj,   SiteKind::VProj,
                                        SiteKind::OProj,   SiteKind::FfnGate, SiteKind::FfnUp,
                                        SiteKind::FfnDown, SiteKind::Logits};

std::vector<Fault> in_feeding();
std::vector<Fault> in_row_ops();
std::vector<Fault> in_products();
std::vector<Fault> in_formats();
std::vector<Fault> in_rope();
std::vector<Fault> in_attention();
std::vector<Fault> in_cache();
std::vector<Fault> in_routing();
std::vector<Fault> in_precision();
std::vector<Fault> in_quantising();
std::vector<Fault> in_general();

// Rounds each step's rows by themselves, and returns the ties.
Matrix round_steps(const reference::Scheme& scheme, const Timeline& timeline, Matrix& values);
void quantise_input(const reference::Scheme& scheme, size_t input, Trial& trial, const Clue& clue);

// For a fault that changes a setting of one op. A node of its role that has another op is spared.
template <typename Target, void (*Change)(Target&, Trial&, const Guess&, const Clue&)>
void suppose_in(Trial& trial, const Guess& guess, const Clue& clue) {
  if (auto* target = std::get_if<Target>(&trial.op)) Change(*target, trial, guess, clue);
}

// The model's value of such a setting.
template <typename Target, typename Value>
double setting_of(const Clue& clue, Value Target::*member) {
  const auto* target = std::get_if<Target>(&clue.node.op);
  return target != nullptr ? static_cast<double>(target->*member) : 0;
}

// From `low` to `high`, each `factor` times the last.
std::vector<Guess> geometric(double low, double high, double factor, size_t variant = 0);
std::vector<Guess> each_of(size_t count);

}  // namespace faults
}  // namespace lockstep
