// An op that takes another tensor of the model, or another expert.

#include <fmt/format.h>

#include "harness/changes/program_edit.hpp"

namespace lockstep::changes {
namespace {

using reference::CodedWeight;
using reference::Node;
using reference::OpKind;

// Across a span each try costs the rest of the span, so only the likeliest layers get one.
std::vector<const Node*> nodes_to_borrow_from(const Suspect& suspect) {
  const auto distance = [&](const Node* node) {
    return node->site.layer == no_layer ? 1
                                        : std::abs(node->site.layer - suspect.node().site.layer);
  };
  std::vector<const Node*> nodes;
  for (const Node& node : suspect.clue.graph) {
    if (suspect.is_the_failing_site() || distance(&node) <= 1 || node.site.layer == 0)
      nodes.push_back(&node);
  }
  std::ranges::stable_sort(nodes, {}, distance);
  return nodes;
}

std::string with_tensor(std::string words, const CodedWeight& weight) {
  return weight.makeup.tensor.empty() ? words
                                      : fmt::format("{}, in {}", words, weight.makeup.tensor);
}

void add_matrix_of(const Node& other, const Node& node, Changes& changes) {
  const CodedWeight* own = reference::large_weights(node.op);
  const CodedWeight* weight = reference::large_weights(other.op);
  if (&other == &node || own == nullptr || weight == nullptr || weight->rows != own->rows ||
      weight->cols != own->cols)
    return;
  Change change{
      &fault_named("wrong-weight"), with_tensor("the matrix of " + name_of(other), *weight),
      [weight](Trial& trial, auto&&...) { *reference::large_weights(trial.op) = *weight; }};
  const bool is_product = reference::kind_of(node.op) == OpKind::Product;
  if (is_product && other.site.name == node.site.name) {
    change = {&fault_named("weight-wrong-layer"),
              "",
              change.suppose,
              std::to_string(other.site.layer),
              {static_cast<double>(other.site.layer)},
              node.site.layer};
  } else if (node.role == SiteKind::Logits && reference::kind_of(other.op) == OpKind::Table) {
    change = {&fault_named("head-tied"), "", change.suppose};
  }
  changes.push_back(std::move(change));
}

CodedWeight bias_in(reference::Op op) {
  const CodedWeight* bias = reference::bias_of(op);
  return bias != nullptr ? *bias : CodedWeight();
}

Suppose with_bias(const CodedWeight& bias) {
  return [bias](Trial& trial, auto&&...) { *reference::bias_of(trial.op) = bias; };
}

void add_biases(const Suspect& suspect, std::span<const Node* const> others, Changes& changes) {
  const CodedWeight own = bias_in(suspect.node().op);
  if (own.empty()) return;
  changes.push_back({&fault_named("bias-dropped"), "", with_bias({}), "bias"});
  const auto scale = [own](Trial& trial, const Guess& guess, const Clue& /*clue*/) {
    *reference::bias_of(trial.op) =
        reference::transformed(own, [guess](double value) { return guess.value * value; });
  };
  changes.push_back({&fault_named("wrong-constant"),
                     "a factor on the bias",
                     scale,
                     "bias",
                     {},
                     1,
                     starts_around(1)});
  for (const Node* other : others) {
    const auto program = reference::as_program(other->op, other->type.row().cols());
    for (size_t i = 0; program && i < program->weights.size(); ++i) {
      const reference::AssembledWeight& small = *program->weights[i];
      if (small.size() != own.cols) continue;
      Matrix values({0, 1}, own.cols);
      small.read(0, 1, values.values);
      changes.push_back(
          {&fault_named("wrong-weight"),
           fmt::format("{} of {} as the bias", small.first_tensor(), name_of(*other)),
           with_bias(reference::computed(1, own.cols, [values](RowRange) { return values; }))});
    }
    const CodedWeight bias = bias_in(other->op);
    if (other != &suspect.node() && !bias.empty() && bias.cols == own.cols)
      changes.push_back(
          {&fault_named("wrong-weight"), "the bias of " + name_of(*other), with_bias(bias)});
  }
}

void add_small_weights(const Suspect& suspect, std::span<const Node* const> others,
                       Changes& changes) {
  const auto own = reference::as_program(suspect.node().op, suspect.cols());
  if (!own || own->weights.empty()) return;
  for (const Node* other : others) {
    const auto theirs = reference::as_program(other->op, other->type.row().cols());
    const auto size_of = [](const auto& weight) { return weight->size(); };
    if (theirs && other != &suspect.node() && own->weights.size() > 1 &&
        std::ranges::equal(own->weights, theirs->weights, {}, size_of, size_of)) {
      changes.push_back({&fault_named("wrong-weight"), "the weights of " + name_of(*other),
                         edited(*own, [all = theirs->weights](ProgramEdit& copy, double) {
                           copy.weights = all;
                         })});
    }
    for (size_t j = 0; theirs && j < theirs->weights.size(); ++j) {
      const auto& weight = theirs->weights[j];
      for (size_t i = 0; i < own->weights.size(); ++i) {
        if (weight->size() != own->weights[i]->size() || (other == &suspect.node() && i == j))
          continue;
        const std::string& mine = own->weights[i]->first_tensor();
        changes.push_back(
            {&fault_named("wrong-weight"),
             fmt::format("{} of {}{}", weight->first_tensor(), name_of(*other),
                         own->weights.size() > 1 ? ", in place of " + mine : ""),
             edited(*own, [i, weight](ProgramEdit& copy, double) { copy.weights[i] = weight; })});
      }
    }
  }
}

// expert_for(id) is the expert whose matrix is used.
Suppose with_experts(std::function<double(double id)> expert_for) {
  return [expert_for = std::move(expert_for)](Trial& trial, auto&&...) {
    change_input(trial, 1, [&](Matrix& ids) {
      for (double& id : ids.values) id = expert_for(id);
    });
  };
}

void add_experts(const Suspect& suspect, Changes& changes) {
  const Clue& clue = suspect.clue;
  const size_t experts = reference::large_weights(clue.node.op)->rows / clue.node.type.row().width;
  const auto count = static_cast<double>(experts);
  const auto add = [&](const std::string& what, std::function<double(double)> expert_for) {
    changes.push_back(
        {&fault_named("wrong-weight"), what, with_experts(std::move(expert_for)), what});
  };
  add("the next expert's matrix", [count](double id) { return std::fmod(id + 1, count); });
  add("the previous expert's matrix",
      [count](double id) { return std::fmod(id + count - 1, count); });
  add("the experts in reverse order", [count](double id) { return count - 1 - id; });
  add("the matrix of expert 0 for all", [](double) { return 0; });
  // One of those that a wrong row chose is to blame, if any one is.
  const size_t row = suspect.glanced_row;
  for (const double chosen : clue.read(suspect.input(1).site, {row, row + 1}).values) {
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

void in_weights(const Suspect& suspect, Changes& changes) {
  const std::vector<const Node*> others = nodes_to_borrow_from(suspect);
  for (const Node* other : others) add_matrix_of(*other, suspect.node(), changes);
  add_biases(suspect, others, changes);
  add_small_weights(suspect, others, changes);
  if (reference::kind_of(suspect.node().op) == OpKind::Experts) add_experts(suspect, changes);
}

}  // namespace lockstep::changes
