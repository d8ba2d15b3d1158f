// Changes to the scores and weights inside attention, which is one op and no program.

#include <fmt/format.h>

#include "harness/changes/functions.hpp"
#include "harness/changes/key_rule.hpp"
#include "harness/changes/orders.hpp"

namespace lockstep::changes {
namespace {

using reference::AttentionShape;

// Each head weighs its values by weigh(the scores of head_for(that head)).
template <typename HeadFor, typename Weigh>
Suppose attending(HeadFor head_for, Weigh weigh) {
  return [=](Trial& trial, auto&&...) {
    trial.instead = [=, &trial] {
      const AttentionShape& shape = *reference::attention_shape(trial.op);
      const reference::Call call = trial.call();
      const auto fill = [&](size_t row, size_t head, const reference::VisibleKeys& visible,
                            std::span<double> y) {
        const std::vector<double> weights =
            weigh(head_scores(shape, call.input(0)[row], call.input(1), visible, head_for(head)));
        for (size_t j = 0; j < weights.size(); ++j) {
          const auto v = shape.value_head_of(call.input(2)[visible.rows[j]], head);
          for (size_t i = 0; i < y.size(); ++i) y[i] += weights[j] * v[i];
        }
      };
      return reference::by_head(call, shape, shape.value_dim(), fill);
    };
  };
}

void add_other_softmaxes(Changes& changes) {
  for (const std::string_view name : {"sigmoid", "exp", "relu", "softplus"}) {
    const auto weigh = [&function = primitive_named(name)](std::vector<double> scores) {
      for (double& score : scores) score = function.of_values(score, 0, 0);
      return scores;
    };
    changes.push_back({&fault_named("wrong-function"), fmt::format("{} in place of softmax", name),
                       attending(std::identity(), weigh), std::string(name)});
  }
}

void add_orders_of_heads(const AttentionShape& shape, Changes& changes) {
  for (const Shuffle& shuffle : shuffles()) {
    const auto head_for = [&shuffle, heads = shape.heads](size_t head) {
      return shuffle.source_of(head, heads);
    };
    const std::string what = fmt::format("the scores have their heads {}", shuffle.words);
    changes.push_back(
        {&fault_named("permuted"), what,
         attending(head_for,
                   [](const std::vector<double>& scores) { return reference::softmax(scores); }),
         what});
  }
}

// If the mask had been added to them, it is lost as well.
void add_unwritten_scores(Changes& changes) {
  for (const bool keeps_mask : {true, false}) {
    const auto suppose = [keeps_mask](Trial& trial, auto&&...) {
      reference::attention_shape(trial.op)->scale = 0;
      if (keeps_mask) return;
      trial.change_mask([&timeline = trial.timeline](size_t row, std::vector<size_t>& keys) {
        keys = timeline.history(timeline.step_mates(row).back());
      });
    };
    const std::string what = keeps_mask ? "the scores are 0" : "the masked scores are 0";
    changes.push_back({&fault_named("not-written"), what, suppose, what});
  }
}

void add_skipped_terms(const AttentionShape& shape, Changes& changes) {
  for (const auto& [name, member] :
       {std::pair{"sinks", &AttentionShape::sinks}, {"slopes", &AttentionShape::slopes}}) {
    if ((shape.*member).empty()) continue;
    const auto suppose = [left_out = member](Trial& trial, auto&&...) {
      (reference::attention_shape(trial.op)->*left_out).clear();
    };
    changes.push_back(
        {&fault_named("op-skipped"), fmt::format("attention's {}", name), suppose, name});
  }
}

}  // namespace

void in_attention(const Suspect& suspect, Changes& changes) {
  if (!has_keys_and_values(suspect.node())) return;
  const AttentionShape& shape = *reference::attention_shape(suspect.node().op);
  add_other_softmaxes(changes);
  add_orders_of_heads(shape, changes);
  add_unwritten_scores(changes);
  add_skipped_terms(shape, changes);
}

}  // namespace lockstep::changes
