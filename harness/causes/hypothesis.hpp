#pragma once

#include "harness/causes/faults.hpp"
#include "harness/replay/trial.hpp"

namespace lockstep {

struct Generator;
struct Suspect;

// What an engine may be doing: one change, made to one op of a graph or alike to several.
struct Hypothesis {
  const Fault* fault = nullptr;
  std::string what;                  // in words: "the gain of layers.2.attn_norm"
  std::map<size_t, Alteration> ops;  // by node
  // Changes to several ops that have the same fault and key may be one line of the engine's code.
  std::optional<std::string> key = what;
  // If this is not empty, other rows of those ops stay right. Later rows may read both kinds.
  std::vector<bool> only_in_rows = {};

  double value = NAN;               // of the fault's parameter, which the ops get as Trial::value
  std::optional<double> own = {};   // the model's value
  std::vector<double> starts = {};  // if there are any, the value is fitted from them

  // The prior, beside a change to a whole op. Likelier hypotheses are tried first, and are
  // preferred where several give the same values.
  double odds = 1;
  const Fault* gives_way_to = nullptr;  // which says the same more simply, if it holds everywhere
  // It is no fault, and is there only to keep one that resembles it from being named.
  bool is_null = false;
  // It predicts no other values, only more noise. `admits` may then ask whether the recorded values
  // could come from it.
  bool only_adds_noise = false;
  std::function<bool(const Matrix& actual, const Matrix& noise)> admits = {};
  bool runs_once_a_step = false;  // and so costs that many times the op

  std::string advice = {};  // in place of the fault's
  std::function<reports::KeysOfRow(size_t row)> keys_of = {};

  const Generator* generator = nullptr;
  // If it was costly to find: adds the same for an op in a later layer, if that can have it.
  std::function<void(Suspect&)> add_again = {};

  bool is_fitted() const { return !starts.empty(); }

  Hypothesis& with_key(std::optional<std::string> other);
  Hypothesis& with_value(double of_engine, std::optional<double> of_model = {});
  Hypothesis& with_odds(double prior);
  Hypothesis& fitted_around(double of_model);
};

using Hypotheses = std::vector<Hypothesis>;

// In a span, one wrong line of code may have changed all the ops that can have the change, or those
// of one kind in every layer, or just one. `singles` are in graph order.
Hypotheses with_joint_ones(const Hypotheses& singles, const reference::Graph& graph);

// What nodes that do the same job in different layers share.
std::string_view job_of(const reference::Node& node);

}  // namespace lockstep
