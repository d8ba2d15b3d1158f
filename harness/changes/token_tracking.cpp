#include "harness/changes/token_tracking.hpp"

namespace lockstep::changes {
namespace {

using reference::Dependence;
using reference::Lane;
using reference::Lanes;
using reference::Program;
using reference::ProgramStep;

// The second plane counts tokens from 1, and has 0 for a constant.
class TokenTracking final : public reference::Arithmetic {
 public:
  using Redo = std::function<void(Lanes values, Lanes tokens)>;

  TokenTracking(const Program& program, size_t step, Redo redo)
      : program_(program), step_(program.steps[step]), redo_(std::move(redo)) {}

  size_t planes() const override { return 2; }

  void start(const reference::Buffer& buffer, std::span<double> planes) const override {
    const size_t width = buffer.size / program_.length;
    for (size_t i = 0; buffer.input && i < buffer.size; ++i) {
      const size_t token = i / width;
      planes[buffer.size + i] = static_cast<double>(token + 1);
    }
  }

  void apply(const ProgramStep& step, Lanes lanes) const override {
    const Lanes values = lanes.first(step.views.size());
    const Lanes tokens = lanes.last(step.views.size());
    step.primitive->apply(values);
    if (&step > &step_) return;
    const bool is_by_value = step.primitive->of_values != nullptr;
    double latest = 0;
    for (const Lane& input : tokens.subspan(1)) {
      for (size_t i = 0; !is_by_value && i < input.size; ++i) latest = std::max(latest, input[i]);
    }
    for (size_t i = 0; i < tokens[0].size; ++i) {
      double own = latest;
      for (size_t input = 1; is_by_value && input < tokens.size(); ++input)
        own = std::max(own, tokens[input][i]);
      tokens[0][i] = own;
    }
    if (&step == &step_) redo_(values, tokens);
  }

 private:
  const Program& program_;
  const ProgramStep& step_;
  Redo redo_;
};

}  // namespace

StateSteps steps_that_feed_states(const reference::BoundProgram& bound) {
  constexpr size_t widest_window = 8;
  constexpr size_t most = 16;
  const Program& program = *bound.program;
  std::vector<bool> varies(program.buffers.size());
  for (size_t i = 0; i < varies.size(); ++i) varies[i] = program.buffers[i].input.has_value();
  StateSteps found;
  for (size_t index = 0; index < program.steps.size(); ++index) {
    const ProgramStep& step = program.steps[index];
    const size_t out = step.views[0].buffer;
    if (std::ranges::none_of(step.views, [&](const auto& view) { return varies[view.buffer]; }))
      continue;
    varies[out] = true;
    const Dependence dependence = step.primitive->dependence;
    if (dependence == Dependence::Dot && step.views[1].length <= widest_window &&
        found.by_token.empty()) {
      found.windows.push_back(index);
    } else if ((dependence == Dependence::Smooth || dependence == Dependence::Cancelling) &&
               found.by_token.size() < most) {
      found.by_token.push_back(index);
    }
  }
  return found;
}

Matrix run_without_tokens(const reference::BoundProgram& bound, const reference::Call& call,
                          size_t step, RowRange tokens) {
  const auto redo = [tokens](Lanes values, Lanes latest) {
    for (size_t i = 0; i < values[0].size; ++i) {
      const auto count = static_cast<size_t>(latest[0][i]);
      if (count > tokens.begin && count <= tokens.end) values[0][i] = 0;
    }
  };
  return reference::SequenceProgram{bound}.run(call, TokenTracking(*bound.program, step, redo));
}

Matrix run_within_steps(const reference::BoundProgram& bound, const reference::Call& call,
                        size_t step, std::span<const size_t> step_starts) {
  const auto redo = [step_starts](Lanes values, Lanes latest) {
    const auto count = static_cast<size_t>(latest[0][0]);
    if (count == 0 || count > step_starts.size()) return;
    for (size_t i = 0; i < values[1].size; ++i) {
      if (static_cast<size_t>(std::max(latest[1][i], latest[2][i])) <= step_starts[count - 1])
        values[0][0] -= values[1][i] * values[2][i];
    }
  };
  return reference::SequenceProgram{bound}.run(call, TokenTracking(*bound.program, step, redo));
}

}  // namespace lockstep::changes
