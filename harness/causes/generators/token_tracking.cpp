#include "harness/causes/generators/token_tracking.hpp"

namespace lockstep::generators {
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
  constexpr size_t most = 24;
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
        !(varies[step.views[1].buffer] && varies[step.views[2].buffer])) {
      found.windows.push_back(index);
      found.by_token.clear();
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

reference::BoundProgram steps_up_to(const reference::BoundProgram& bound, size_t step) {
  const Program& whole = *bound.program;
  std::vector<ProgramStep> steps = whole.steps;
  steps.resize(step + 1);
  return {std::make_shared<Program>(whole.length, whole.buffers, std::move(steps), ""),
          bound.weights};
}

ByToken results_of(const reference::BoundProgram& bound, const reference::Call& call, size_t step) {
  ByToken results(bound.program->length);
  const auto keep = [&](Lanes values, Lanes latest) {
    if (const auto count = static_cast<size_t>(latest[0][0]); count > 0)
      results[count - 1].push_back(values[0][0]);
  };
  reference::SequenceProgram{bound}.run(call, TokenTracking(*bound.program, step, keep));
  return results;
}

Matrix run_with_results(const reference::BoundProgram& bound, const reference::Call& call,
                        size_t step, const ByToken& results) {
  std::vector<size_t> used(results.size());
  const auto redo = [&](Lanes values, Lanes latest) {
    const size_t token = static_cast<size_t>(latest[0][0]) - 1;
    if (token < results.size() && used[token] < results[token].size())
      values[0][0] = results[token][used[token]++];
  };
  return reference::SequenceProgram{bound}.run(call, TokenTracking(*bound.program, step, redo));
}

}  // namespace lockstep::generators
