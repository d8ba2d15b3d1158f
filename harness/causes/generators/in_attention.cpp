// Changes to the scores and weights inside attention, which is one op and no program.

#include <fmt/format.h>

#include "harness/causes/generators/functions.hpp"
#include "harness/causes/generators/generators.hpp"
#include "harness/causes/generators/orders.hpp"

namespace lockstep::generators {
namespace {

using reference::AttentionShape;

// Each head weighs its values by weigh(the scores of head_for(that head)).
template <typename HeadFor, typename Weigh>
Alteration attending(HeadFor head_for, Weigh weigh) {
  return [=](Trial& trial) {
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

// If the mask had been added to them, it is lost as well.
void zero_scores(bool keeps_mask, Trial& trial) {
  reference::attention_shape(trial.op)->scale = 0;
  if (keeps_mask) return;
  trial.change_mask([&timeline = trial.timeline](size_t row, std::vector<size_t>& keys) {
    keys = timeline.history(timeline.step_mates(row).back());
  });
}

}  // namespace

void in_attention(Suspect& suspect) {
  if (!reference::is_attention(suspect.node.op)) return;
  const AttentionShape& shape = *reference::attention_shape(suspect.node.op);
  for (const std::string_view name : {"sigmoid", "exp", "relu", "softplus"}) {
    const auto weigh = [&function = primitive_named(name)](std::vector<double> scores) {
      for (double& score : scores) score = function.of_values(score, 0, 0);
      return scores;
    };
    suspect.add("wrong-function", fmt::format("{} in place of softmax", name),
                attending(std::identity(), weigh));
  }
  for (const Shuffle& shuffle : shuffles()) {
    const auto head_for = [&shuffle, heads = shape.heads](size_t head) {
      return shuffle.source_of(head, heads);
    };
    const auto weigh = [](const std::vector<double>& scores) { return reference::softmax(scores); };
    suspect.add("permuted", fmt::format("the scores have their heads {}", shuffle.words),
                attending(head_for, weigh));
  }
  suspect.add("not-written", "the scores are 0", std::bind_front(zero_scores, true));
  if (shape.is_causal)
    suspect.add("not-written", "the masked scores are 0", std::bind_front(zero_scores, false));
  for (const auto& [name, member] :
       {std::pair{"sinks", &AttentionShape::sinks}, {"slopes", &AttentionShape::slopes}}) {
    if ((shape.*member).empty()) continue;
    suspect.add("op-skipped", fmt::format("attention's {}", name),
                [left_out = member](Trial& trial) {
                  (reference::attention_shape(trial.op)->*left_out).clear();
                });
  }
}

}  // namespace lockstep::generators
