// Changes to an op's settings.

#include <fmt/format.h>

#include "harness/changes/change.hpp"

namespace lockstep::changes {
namespace {

using reference::OpKind;

const Fault& fault_of_setting(std::string_view name, OpKind kind) {
  if (name == "epsilon") return fault_named("norm-eps");
  if (name == "scale" && kind == OpKind::Table) return fault_named("embed-scale");
  return fault_named(name == "scale" && kind == OpKind::Attention ? "attn-scale"
                                                                  : "wrong-constant");
}

void add_scalar(std::string_view name, double own, OpKind kind, Changes& changes) {
  const auto set = [name](Trial& trial, const Guess& guess, const Clue& /*clue*/) {
    *reference::scalars_of(trial.op).at(name) = std::isnan(guess.value) ? 0 : guess.value;
  };
  const Fault& fault = fault_of_setting(name, kind);
  const std::string key(name);
  if (name == "cap" && own != 0) changes.push_back({&fault_named("softcap-missing"), "", set, key});
  // A product's scale of 1 is a factor on its result, which any op may have.
  if (own == 0 || (own == 1 && kind == OpKind::Product)) return;
  changes.push_back(
      {&fault, fault.is_general ? "the " + key : "", set, key, {}, own, starts_around(own)});
}

}  // namespace

void in_settings(const Suspect& suspect, Changes& changes) {
  reference::Op op = suspect.node().op;
  for (const auto& [name, value] : reference::scalars_of(op))
    add_scalar(name, *value, reference::kind_of(op), changes);
}

}  // namespace lockstep::changes
