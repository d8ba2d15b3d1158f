#pragma once

#include "harness/causes/suspect.hpp"

// Each generator adds the hypotheses of one kind that an op could have. They are made from the op,
// so a model needs no list of its own.
namespace lockstep {
namespace generators {

void in_norms_and_gates(Suspect& suspect);
void in_stored_weights(Suspect& suspect);
void in_rope(Suspect& suspect);
void in_positions(Suspect& suspect);
void in_masks(Suspect& suspect);
void in_routing(Suspect& suspect);
void in_precision(Suspect& suspect);
void in_formula_types(Suspect& suspect);
void in_schemes(Suspect& suspect);
void in_settings(Suspect& suspect);
void in_attention(Suspect& suspect);
void in_state(Suspect& suspect);
void in_steps(Suspect& suspect);
void in_weights(Suspect& suspect);
void in_inputs(Suspect& suspect);
void in_result(Suspect& suspect);
void in_sums(Suspect& suspect);
void in_order(Suspect& suspect);
void in_quantising(Suspect& suspect);
void in_intermediates(Suspect& suspect);
void in_keys(Suspect& suspect);
void in_hidden_ranges(Suspect& suspect);

// A fitted factor on the results of these nodes.
Hypothesis factor_on(const reference::Graph& graph, const std::vector<size_t>& nodes);

}  // namespace generators

struct Generator {
  void (*add)(Suspect& suspect);
  // It searches for its hypotheses, and so runs only if the others have not settled the matter.
  bool is_costly = false;
  bool blames_inputs = false;
};

inline constexpr auto all_generators = [] {
  using namespace generators;
  return std::to_array<Generator>({{in_norms_and_gates},
                                   {in_stored_weights},
                                   {in_rope},
                                   {in_positions},
                                   {in_masks},
                                   {in_routing},
                                   {in_precision},
                                   {in_formula_types},
                                   {in_schemes},
                                   {in_settings},
                                   {in_attention},
                                   {in_state},
                                   {in_steps},
                                   {in_weights},
                                   {.add = in_inputs, .blames_inputs = true},
                                   {in_result},
                                   {in_sums},
                                   {in_order},
                                   {in_quantising},
                                   {in_intermediates},
                                   {in_keys, true},
                                   {in_hidden_ranges, true}});
}();

}  // namespace lockstep
