#pragma once

#include <cmath>
#include <optional>
#include <vector>

#include "model/site.hpp"
#include "reports/verdict.hpp"

namespace lockstep {

struct Parameter {
  enum class Kind { Real, Count, Choice };

  std::string_view name;
  Kind kind = Kind::Real;
  // What --inject plants if it is given no value. Without one, the fault picks its own.
  std::optional<double> usual = {};
  double lowest = -INFINITY;
  std::vector<std::string_view> choices = {};  // the value is an index
  bool may_be_zero = false;  // and is reported so, if every smaller value fits as well

  std::string text_of(double value) const;
};

// What the search must know of a fault to rank it.
struct FaultTraits {
  // 0 for a specific fault. One change often has several true descriptions: to leave an op out is
  // to give the next one another input. Of those, the least general is named.
  int generality = 0;
  bool may_be_a_factor = false;   // so a constant factor that fits as well is no rival to it
  bool may_be_meant = false;      // it is a way of rounding, which an option could declare
  bool spares_scores = false;     // so at attn_context it is no cause of wrong scores
  bool is_often_partial = false;  // and so the likelier where only part of a site is wrong
};

// A cause that can be named, as `lockstep faults` lists it.
struct Fault {
  std::string_view name;
  std::string_view description;  // "The engine ..."
  std::string_view advice;       // where to look
  std::string_view shows_at;
  std::vector<SiteKind> sites = {};  // of a built-in family that can have it
  std::optional<Parameter> parameter = {};
  FaultTraits traits = {};

  bool is_general() const { return traits.generality > 0; }
  // `value` is the engine's value of the parameter, and `own` the model's.
  reports::Cause as_cause(std::string evidence, double value = NAN, std::optional<double> own = {},
                          std::vector<std::string> details = {}) const;
};

// In the order in which they show in a forward pass.
const std::vector<Fault>& fault_table();
const Fault& fault_named(std::string_view name);

}  // namespace lockstep
