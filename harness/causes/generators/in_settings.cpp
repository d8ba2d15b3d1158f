// Changes to the settings of a fused op: a scale, a cap, an epsilon, a gain or the gated branch.

#include "harness/causes/generators/generators.hpp"

namespace lockstep::generators {

void in_settings(Suspect& suspect) {
  using reference::OpKind;
  reference::Op op = suspect.fused_op(suspect.index);
  const OpKind kind = reference::kind_of(op);
  for (const auto& [name, own] : reference::scalars_of(op)) {
    const auto set = [setting = name](Trial& trial) {
      *reference::scalars_of(trial.op).at(setting) = std::isnan(trial.value) ? 0 : trial.value;
    };
    // A product's scale of 1 is a factor on its result, which any op may have.
    if (*own == 0 || (*own == 1 && kind == OpKind::Product)) continue;
    if (name == "cap") suspect.add("softcap-missing", "", set);
    const std::string_view listed = name == "epsilon"           ? "norm-eps"
                                    : name != "scale"           ? ""
                                    : kind == OpKind::Table     ? "embed-scale"
                                    : kind == OpKind::Attention ? "attn-scale"
                                                                : "";
    (listed.empty() ? suspect.add("wrong-constant", "the " + std::string(name), set)
                    : suspect.add_to_fused(listed, "", set))
        .fitted_around(*own);
  }
}

void in_norms_and_gates(Suspect& suspect) {
  const reference::Op& op = suspect.fused_op(suspect.index);
  const reference::RmsNorm* norm = reference::norm_of(op);
  // ggml has a norm without a gain, and then multiplies.
  if (norm != nullptr &&
      (!suspect.lifted.contains(suspect.index) ||
       std::ranges::any_of(norm->gains(), [](double gain) { return std::abs(gain - 1) > 1e-9; }))) {
    for (const double offset : {1, -1}) {
      suspect.add_to_fused(
          "norm-gain-offset",
          offset > 0 ? "its gain is too large by 1" : "its gain is too small by 1",
          [offset](Trial& trial) { reference::norm_of(trial.op)->gain_offset += offset; });
    }
  }
  if (reference::kind_of(op) == reference::OpKind::Activation) {
    suspect.add_to_fused("gate-up-swapped", "", [](Trial& trial) {
      std::swap(trial.inputs.front(), trial.inputs.back());
    });
  }
}

}  // namespace lockstep::generators
