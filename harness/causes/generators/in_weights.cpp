// An op that takes another tensor of the model, or another expert.

#include <fmt/format.h>

#include "harness/causes/generators/generators.hpp"
#include "harness/causes/generators/program_edit.hpp"

namespace lockstep::generators {
namespace {

using reference::CodedWeight;
using reference::Node;
using reference::OpKind;

// Across a span each try costs the rest of the span, so only the likeliest layers get one.
std::vector<const Node*> nodes_to_borrow_from(const Suspect& suspect) {
  const auto distance = [&](const Node* node) {
    return node->site.layer == no_layer ? 1 : std::abs(node->site.layer - suspect.node.site.layer);
  };
  std::vector<const Node*> nodes;
  for (const Node& node : suspect.graph) {
    if (suspect.is_the_failing_site() || distance(&node) <= 1 || node.site.layer == 0)
      nodes.push_back(&node);
  }
  std::ranges::stable_sort(nodes, {}, distance);
  return nodes;
}

// It concerns one op alone.
void add_wrong_weight(Suspect& suspect, std::string what, Alteration change) {
  suspect.add("wrong-weight", std::move(what), std::move(change)).with_key({});
}

void add_matrix_of(Suspect& suspect, const Node& other) {
  const Node& node = suspect.node;
  const CodedWeight* own = reference::large_weights(node.op);
  const CodedWeight* weight = reference::large_weights(other.op);
  if (&other == &node || own == nullptr || weight == nullptr || weight->rows != own->rows ||
      weight->cols != own->cols)
    return;
  const auto borrow = [weight](Trial& trial) { *reference::large_weights(trial.op) = *weight; };
  if (reference::kind_of(node.op) == OpKind::Product && other.site.name == node.site.name) {
    suspect.add("weight-wrong-layer", "", borrow).with_value(other.site.layer, node.site.layer);
  } else if (node.site.name == sites::logits && reference::kind_of(other.op) == OpKind::Table) {
    suspect.add("head-tied", "", borrow).with_key({});
  } else {
    const std::string& tensor = weight->makeup.tensor;
    add_wrong_weight(suspect,
                     "the matrix of " + name_of(other) + (tensor.empty() ? "" : ", in " + tensor),
                     borrow);
  }
}

CodedWeight bias_in(reference::Op op) {
  const CodedWeight* bias = reference::bias_of(op);
  return bias != nullptr ? *bias : CodedWeight();
}

Alteration with_bias(const CodedWeight& bias) {
  return [bias](Trial& trial) { *reference::bias_of(trial.op) = bias; };
}

void add_biases(Suspect& suspect, std::span<const Node* const> others) {
  const CodedWeight own = bias_in(suspect.node.op);
  if (own.empty()) return;
  suspect.add("bias-dropped", "", with_bias({}));
  suspect
      .add("wrong-constant", "a factor on the bias",
           [own](Trial& trial) {
             *reference::bias_of(trial.op) = reference::transformed(
                 own, [factor = trial.value](double value) { return factor * value; });
           })
      .fitted_around(1);
  for (const Node* other : others) {
    const auto program = reference::as_program(other->op, other->type.row().cols());
    for (size_t i = 0; program && i < program->weights.size(); ++i) {
      const reference::AssembledWeight& small = *program->weights[i];
      if (small.size() != own.cols) continue;
      Matrix values({0, 1}, own.cols);
      small.read(0, 1, values.values);
      add_wrong_weight(
          suspect, fmt::format("{} of {} as the bias", small.first_tensor(), name_of(*other)),
          with_bias(reference::computed(1, own.cols, [values](RowRange) { return values; })));
    }
    const CodedWeight bias = bias_in(other->op);
    if (other != &suspect.node && !bias.empty() && bias.cols == own.cols)
      add_wrong_weight(suspect, "the bias of " + name_of(*other), with_bias(bias));
  }
}

void add_small_weights(Suspect& suspect, std::span<const Node* const> others) {
  const auto own = reference::as_program(suspect.node.op, suspect.cols());
  if (!own || own->weights.empty()) return;
  for (const Node* other : others) {
    const auto theirs = reference::as_program(other->op, other->type.row().cols());
    const auto size_of = [](const auto& weight) { return weight->size(); };
    if (theirs && other != &suspect.node && own->weights.size() > 1 &&
        std::ranges::equal(own->weights, theirs->weights, {}, size_of, size_of)) {
      add_wrong_weight(
          suspect, "the weights of " + name_of(*other),
          edited(*own, [all = theirs->weights](ProgramEdit& copy, double) { copy.weights = all; }));
    }
    for (size_t j = 0; theirs && j < theirs->weights.size(); ++j) {
      const auto& weight = theirs->weights[j];
      for (size_t i = 0; i < own->weights.size(); ++i) {
        if (weight->size() != own->weights[i]->size() || (other == &suspect.node && i == j))
          continue;
        const std::string& mine = own->weights[i]->first_tensor();
        add_wrong_weight(
            suspect,
            fmt::format("{} of {}{}", weight->first_tensor(), name_of(*other),
                        own->weights.size() > 1 ? ", in place of " + mine : ""),
            edited(*own, [i, weight](ProgramEdit& copy, double) { copy.weights[i] = weight; }));
      }
    }
  }
}

// expert_for(id) is the expert whose matrix is used.
Alteration with_experts(std::function<double(double id)> expert_for) {
  return [expert_for = std::move(expert_for)](Trial& trial) {
    trial.change_input(1, [&](Matrix& ids) {
      for (double& id : ids.values) id = expert_for(id);
    });
  };
}

void add_experts(Suspect& suspect) {
  const size_t experts =
      reference::large_weights(suspect.node.op)->rows / suspect.node.type.row().width;
  const auto count = static_cast<double>(experts);
  const auto add = [&](const std::string& what, std::function<double(double)> expert_for) {
    suspect.add("wrong-weight", what, with_experts(std::move(expert_for)));
  };
  add("the next expert's matrix", [count](double id) { return std::fmod(id + 1, count); });
  add("the previous expert's matrix",
      [count](double id) { return std::fmod(id + count - 1, count); });
  add("the experts in reverse order", [count](double id) { return count - 1 - id; });
  add("the matrix of expert 0 for all", [](double) { return 0; });
  // One of those that a wrong row chose is to blame, if any one is.
  const size_t row = suspect.worst_row;
  for (const double chosen : suspect.read(suspect.node.inputs[1], {row, row + 1}).values) {
    for (size_t index = 0; index < experts; ++index) {
      const auto other = static_cast<double>(index);
      if (other == chosen) continue;
      add(fmt::format("the matrix of expert {} for expert {}", other, chosen),
          [=](double id) { return id == chosen ? other : id; });
      add(fmt::format("experts {} and {} swapped", chosen, other), [=](double id) {
        return id == chosen ? other : id == other ? chosen : id;
      });
    }
  }
}

}  // namespace

void in_weights(Suspect& suspect) {
  const std::vector<const Node*> others = nodes_to_borrow_from(suspect);
  for (const Node* other : others) add_matrix_of(suspect, *other);
  add_biases(suspect, others);
  add_small_weights(suspect, others);
  if (reference::kind_of(suspect.node.op) == OpKind::Experts) add_experts(suspect);
}

}  // namespace lockstep::generators
