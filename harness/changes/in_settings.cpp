// Changes to an op's settings, and to the one function that attention has inside it.

#include <fmt/format.h>

#include "harness/changes/change.hpp"
#include "harness/changes/functions.hpp"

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

// Attention in which each key's weight is a function of its score alone.
void weigh_by(const reference::Primitive& function, Trial& trial) {
  trial.instead = [&function, &trial] {
    const reference::AttentionShape& shape = *reference::attention_shape(trial.op);
    const reference::Call call = trial.call();
    const auto fill = [&](size_t row, size_t head, const reference::VisibleKeys& visible,
                          std::span<double> y) {
      const auto scores = head_scores(shape, call.input(0)[row], call.input(1), visible, head);
      for (size_t j = 0; j < scores.size(); ++j) {
        const double weight = function.of_values(scores[j], 0, 0);
        const auto v = shape.value_head_of(call.input(2)[visible.rows[j]], head);
        for (size_t i = 0; i < y.size(); ++i) y[i] += weight * v[i];
      }
    };
    return reference::by_head(call, shape, shape.value_dim(), fill);
  };
}

void add_in_attention(const reference::AttentionShape& shape, Changes& changes) {
  for (const std::string_view name : {"sigmoid", "exp", "relu", "softplus"}) {
    changes.push_back({&fault_named("wrong-function"), fmt::format("{} in place of softmax", name),
                       [&function = primitive_named(name)](Trial& trial, auto&&...) {
                         weigh_by(function, trial);
                       },
                       std::string(name)});
  }
  using Shape = reference::AttentionShape;
  for (const auto& [name, member] :
       {std::pair{"sinks", &Shape::sinks}, {"slopes", &Shape::slopes}}) {
    if ((shape.*member).empty()) continue;
    changes.push_back({&fault_named("op-skipped"), fmt::format("attention's {}", name),
                       [left_out = member](Trial& trial, auto&&...) {
                         (reference::attention_shape(trial.op)->*left_out).clear();
                       },
                       name});
  }
}

}  // namespace

void in_settings(const Suspect& suspect, Changes& changes) {
  reference::Op op = suspect.node().op;
  for (const auto& [name, value] : reference::scalars_of(op))
    add_scalar(name, *value, reference::kind_of(op), changes);
  if (reference::reads_history(op, 2) && reference::reads_cache(op))
    add_in_attention(*reference::attention_shape(op), changes);
}

}  // namespace lockstep::changes
