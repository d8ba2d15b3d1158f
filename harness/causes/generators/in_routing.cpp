// How a mixture of experts weighs and adds up its experts.

#include <numeric>
#include "harness/causes/generators/generators.hpp"

namespace lockstep::generators {
namespace {

using enum SiteKind;

// Of the suspect's own layer, and not after it.
std::optional<size_t> earlier_with(SiteKind role, const Suspect& suspect) {
  for (size_t index = suspect.index + 1; index-- > 0;) {
    const reference::Node& node = suspect.graph[index];
    if (node.role == role && node.site.layer == suspect.node.site.layer) return index;
  }
  return std::nullopt;
}

using ValuesOf = std::function<Matrix(const Trial&)>;

// The values that the router ranks, for the experts that it chose. A softmax, if asked for, is
// over all the experts.
ValuesOf ranked_values(const Suspect& suspect, size_t choice, bool as_softmax) {
  return [=, scores = suspect.graph[choice].inputs[0]](const Trial& trial) {
    Matrix chosen = trial.read(choice, trial.rows);
    const Matrix all = trial.read(scores, trial.rows);
    for (size_t row = all.rows.begin; row < all.rows.end; ++row) {
      const std::vector<double> own =
          as_softmax ? reference::softmax(all[row]) : std::vector(all[row].begin(), all[row].end());
      for (double& id : chosen[row]) {
        const size_t place = reference::place_of(id, own.size());
        id = place < own.size() ? own[place] : NAN;
      }
    }
    return chosen;
  };
}

Alteration replaced_by(const ValuesOf& values_of, double factor) {
  return [=](Trial& trial) {
    trial.afterwards = [values = values_of(trial), factor](Matrix& out) {
      if (values.cols != out.cols) return;
      for (size_t i = 0; i < out.values.size(); ++i) out.values[i] = factor * values.values[i];
    };
  };
}

// Where the weights and the sum are in one span, a factor on either gives the same values.
void add_routed_scale(Suspect& suspect, const char* what, double factor) {
  suspect.add("routed-scale", what, [factor](Trial& trial) {
    trial.afterwards = [factor](Matrix& out) {
      for (double& value : out.values) value *= factor;
    };
  });
}

void normalise_weights(Trial& trial) {
  trial.afterwards = [scale = trial.node.routed_scale](Matrix& out) {
    for (size_t row = out.rows.begin; row < out.rows.end; ++row) {
      const double sum = std::reduce(out[row].begin(), out[row].end());
      for (double& weight : out[row]) weight *= scale / sum;
    }
  };
}

}  // namespace

void in_routing(Suspect& suspect) {
  const std::optional<SiteKind> role = suspect.node.role;
  if (role < ExpertScores || role > ExpertsSum) return;
  const double scale = suspect.node.routed_scale;
  const auto choice = earlier_with(ExpertChoice, suspect);
  if ((role == ExpertWeights || role == ExpertsOut) && scale != 1) {
    add_routed_scale(suspect, "it is missing", 1 / scale);
    add_routed_scale(suspect, "it is applied twice", scale);
  }
  if (const auto scores = earlier_with(ExpertScores, suspect); scores && role == ExpertWeights) {
    const auto picked = [node = *scores](const Trial& trial) {
      return trial.read(node, trial.rows);
    };
    suspect.add("topk-unnormalised", "", replaced_by(picked, scale));
    // A model that takes its softmax after choosing normalises by that alone.
    if (choice)
      suspect
          .add("topk-unnormalised", "", replaced_by(ranked_values(suspect, *choice, true), scale))
          .with_key("softmax");
  }
  // Where a router does no more than pick its weights, the picked scores are the weights.
  if (role == ExpertWeights || role == ExpertScores)
    suspect.add("topk-normalised", "", normalise_weights);
  if (role == ExpertScores && choice)
    suspect.add("router-bias-in-weights", "",
                replaced_by(ranked_values(suspect, *choice, false), 1));
  for (size_t i = 0; role == ExpertsSum && i < suspect.node.inputs.size(); ++i) {
    if (suspect.input(i).role != SharedExpert) continue;
    suspect.add("shared-expert-dropped", "", [i](Trial& trial) {
      trial.change_input(i, [](Matrix& values) { std::ranges::fill(values.values, 0); });
    });
  }
}

}  // namespace lockstep::generators
