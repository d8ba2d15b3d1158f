// Faults in how a mixture of experts weighs and adds up its experts. No built-in family has
// experts, so these can be named but not planted.

#include <numeric>

#include "harness/faults/faults.hpp"

namespace lockstep::faults {
namespace {

using reference::Node;

// Of the suspect's own layer, and not after it.
const Node* earlier_with(SiteKind role, const Clue& clue) {
  for (size_t index = static_cast<size_t>(&clue.node - clue.graph.data()) + 1; index-- > 0;) {
    const Node& node = clue.graph[index];
    if (node.role == role && node.site.layer == clue.node.site.layer) return &node;
  }
  return nullptr;
}

void scale_routed(Trial& trial, const Guess& guess, const Clue& clue) {
  trial.afterwards =
      [factor = std::pow(clue.node.routed_scale, guess.variant == 0 ? -1 : 1)](Matrix& out) {
        for (double& value : out.values) value *= factor;
      };
}

// Where the weights and the sum are in one span, a factor on either gives the same values.
std::vector<Guess> missing_or_doubled(const Clue& clue) {
  if (clue.node.routed_scale == 1) return {};
  return {{0, 0}, {0, 1}};
}

// The values that the router ranks, for the experts that it chose. A softmax, if asked for, is
// over all the experts.
std::optional<Matrix> ranked_values(const Clue& clue, RowRange rows, bool as_softmax) {
  const Node* choice = earlier_with(SiteKind::ExpertChoice, clue);
  if (choice == nullptr) return std::nullopt;
  Matrix chosen = clue.read(choice->site, rows);
  const Matrix all = clue.read(clue.graph[choice->inputs[0]].site, rows);
  for (size_t row = rows.begin; row < rows.end; ++row) {
    const std::vector<double> own =
        as_softmax ? reference::softmax(all[row]) : std::vector(all[row].begin(), all[row].end());
    for (double& id : chosen[row]) {
      const size_t place = reference::place_of(id, own.size());
      id = place < own.size() ? own[place] : NAN;
    }
  }
  return chosen;
}

void replace_result(Trial& trial, std::optional<Matrix> values, double factor) {
  trial.afterwards = [values = std::move(values), factor](Matrix& out) {
    if (!values || values->cols != out.cols) return;
    for (size_t i = 0; i < out.values.size(); ++i) out.values[i] = factor * values->values[i];
  };
}

void weigh_with_bias(Trial& trial, const Guess& /*guess*/, const Clue& clue) {
  replace_result(trial, ranked_values(clue, trial.rows, false), 1);
}

// A model that takes its softmax after choosing normalises by that alone.
void leave_unnormalised(Trial& trial, const Guess& guess, const Clue& clue) {
  const Node* scores = earlier_with(SiteKind::ExpertScores, clue);
  if (scores == nullptr) return;
  replace_result(trial,
                 guess.value == 0 ? clue.read(scores->site, trial.rows)
                                  : ranked_values(clue, trial.rows, true),
                 clue.node.routed_scale);
}

void normalise(Trial& trial, const Guess& /*guess*/, const Clue& clue) {
  trial.afterwards = [scale = clue.node.routed_scale](Matrix& out) {
    for (size_t row = out.rows.begin; row < out.rows.end; ++row) {
      const double sum = std::reduce(out[row].begin(), out[row].end());
      for (double& weight : out[row]) weight *= scale / sum;
    }
  };
}

void drop_shared(Trial& trial, const Guess& /*guess*/, const Clue& clue) {
  for (size_t i = 0; i < trial.inputs.size(); ++i) {
    if (clue.graph[clue.node.inputs[i]].role == SiteKind::SharedExpert)
      trial.replace(i, Matrix(trial.inputs[i]->rows, trial.inputs[i]->cols));
  }
}

}  // namespace

std::vector<Fault> in_routing() {
  using enum SiteKind;
  // Where a router does no more than pick its weights, the picked scores are the weights.
  const std::vector weights = {ExpertWeights, ExpertScores};
  std::vector<Fault> table = {
      {.name = "routed-scale",
       .description = "does not multiply the routed experts by routed_scaling_factor just once",
       .advice = "Look for the factor both in the router and after the experts, or in neither.",
       .shows_at = "a router's weights, or the experts' sum",
       .sites = {ExpertWeights, ExpertsOut},
       .suppose = scale_routed,
       .guesses = missing_or_doubled,
       .variants = {"it is missing", "it is applied twice"},
       .is_a_factor = true},
      {.name = "topk-unnormalised",
       .description = "does not make the chosen experts' weights add up to 1",
       .advice = "Look at how norm_topk_prob is read, and whether the softmax follows the choice.",
       .shows_at = "a router's weights",
       .sites = {ExpertWeights},
       .suppose = leave_unnormalised,
       .guesses = [](const Clue&) { return each_of(2); }},
      {.name = "topk-normalised",
       .description = "makes the chosen experts' weights add up to 1, which the model does not",
       .advice = "Look at how norm_topk_prob is read.",
       .shows_at = "a router's weights",
       .sites = weights,
       .suppose = normalise},
      {.name = "router-bias-in-weights",
       .description = "weighs the experts by their scores with the correction bias in them",
       .advice = "The bias decides only which experts are chosen; take the weights without it.",
       .shows_at = "a router's weights",
       .sites = {ExpertScores},
       .suppose = weigh_with_bias},
      {.name = "shared-expert-dropped",
       .description = "leaves out the shared expert",
       .advice = "Look at whether the loader reads its tensors, and whether its result is added.",
       .shows_at = "the sum of routed and shared experts",
       .sites = {ExpertsSum},
       .suppose = drop_shared},
  };
  for (Fault& fault : table) fault.needs = Needs::Experts;
  return table;
}

}  // namespace lockstep::faults
