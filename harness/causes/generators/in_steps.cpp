// Changes to one step of a norm, RoPE, an activation, a router, a scan or any other program.

#include <fmt/format.h>

#include "harness/causes/generators/functions.hpp"
#include "harness/causes/generators/generators.hpp"
#include "harness/causes/generators/program_edit.hpp"
#include "reference/tensor/extents.hpp"

namespace lockstep::generators {
namespace {

using reference::BufferView;
using reference::Dependence;
using reference::Primitive;
using reference::ProgramStep;

bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, name) > 0;
}

// Its place among the choices of activation-kind.
std::optional<double> as_listed_activation(std::string_view name) {
  const auto& choices = fault_named("activation-kind").parameter.value().choices;
  const auto found = std::ranges::find(choices, name == "gelu_tanh" ? "gelu-tanh" : name);
  if (found == choices.end()) return std::nullopt;
  return static_cast<double>(found - choices.begin());
}

// The odds of a change to one step. It can be given many other functions and operands, each of
// which is the less likely.
constexpr double usual_odds = 0.5;
constexpr double odds_of_a_constant = 1;
constexpr double odds_of_a_function = 0.2;
constexpr double odds_of_an_operand = 0.1;

class StepChanges {
 public:
  StepChanges(Suspect& suspect, reference::BoundProgram bound)
      : suspect_(suspect),
        bound_(std::move(bound)),
        program_(*bound_.program),
        writers_(program_.buffers.size()) {}

  void add_all() {
    for (at_ = 0; at_ < program_.steps.size(); ++at_) {
      lead_up_ = std::hash<std::string>()(fmt::format("{} {}", lead_up_, name()));
      if (is_arithmetic(program_, step())) {
        add_skips();
        add_functions();
        add_tails();
        add_ranges();
        for (size_t operand = 1; operand < step().views.size(); ++operand) {
          add_constant(operand);
          add_other_operands(operand);
        }
      }
      writers_[step().views[0].buffer] = at_;
    }
  }

 private:
  using Edit = std::function<void(ProgramEdit& copy, ProgramStep& step, double value)>;

  const ProgramStep& step() const { return program_.steps[at_]; }
  std::string_view name() const { return step().primitive->name; }

  // The buffer that this one is a copy of.
  size_t origin_of(size_t buffer) const {
    for (size_t copies = 0; copies < at_ && writers_[buffer]; ++copies) {
      const ProgramStep& writer = program_.steps[*writers_[buffer]];
      const size_t written = reference::count_of(writer.shape) * writer.views[0].length;
      if (writer.primitive->dependence != Dependence::Copied ||
          written < program_.buffers[buffer].size)
        break;
      buffer = writer.views[1].buffer;
    }
    return buffer;
  }

  std::optional<double> scalar_in(size_t operand) const {
    const size_t buffer = origin_of(step().views[operand].buffer);
    const std::vector<double>& values = program_.buffers[buffer].values;
    return values.size() == 1 && !writers_[buffer] ? std::optional(values[0]) : std::nullopt;
  }

  std::string in_words(const BufferView& view) const {
    const size_t origin = origin_of(view.buffer);
    const reference::Buffer& buffer = program_.buffers[origin];
    if (writers_[origin])
      return fmt::format("the result of {}", program_.steps[*writers_[origin]].primitive->name);
    if (buffer.weight) return bound_.weights[*buffer.weight]->first_tensor();
    if (!buffer.input)
      return buffer.values.size() == 1 ? fmt::format("{:.7g}", buffer.values[0]) : "a table";
    if (*buffer.input == suspect_.node.inputs.size()) return "the position";
    const std::string whole = name_of(suspect_.input(*buffer.input));
    return view.offset == 0 ? whole : fmt::format("{} from column {}", whole, view.offset);
  }

  Hypothesis& add(std::string_view fault, std::string what, std::string_view tag, double odds,
                  Edit edit) {
    const auto at_step = [at = at_, edit = std::move(edit)](ProgramEdit& copy, double value) {
      edit(copy, copy.steps[at], value);
    };
    return suspect_.add(fault, std::move(what), edited(bound_, at_step))
        .with_key(fmt::format("{} {}", lead_up_, tag))
        .with_odds(odds);
  }

  void add_skips() {
    const std::vector<BufferView>& views = step().views;
    if (!step().primitive->lengths.starts_with("nn")) return;
    for (size_t kept = 1; kept < views.size(); ++kept) {
      const size_t other = views.size() == 3 ? 3 - kept : kept;
      const double neutral = is_one_of(name(), {"add", "sub"}) ? 0 : 1;
      if (scalar_in(kept) || scalar_in(other) == neutral) continue;
      add("op-skipped",
          other == kept ? fmt::format("{} of {}", name(), in_words(views[kept]))
                        : fmt::format("{} with {}", name(), in_words(views[other])),
          fmt::format("skip {}", kept), usual_odds,
          [kept](ProgramEdit&, ProgramStep& step, double) {
            step.primitive = &primitive_named("copy");
            step.views = {step.views[0], step.views[kept]};
          });
    }
  }

  void add_functions() {
    const bool is_square = name() == "pow" && scalar_in(2) == 2;
    const std::vector<const Primitive*> others =
        is_square ? std::vector{&primitive_named("abs")} : other_functions(*step().primitive);
    for (const Primitive* other : others) {
      const auto replace = [other](ProgramEdit&, ProgramStep& step, double) {
        step.primitive = other;
        step.views.resize(other->lengths.size());
      };
      const auto own = as_listed_activation(name());
      const std::string what =
          fmt::format("{} in place of {}", other->name, is_square ? "the square" : name());
      if (const auto choice = as_listed_activation(other->name); own && choice) {
        add("activation-kind", "", other->name, usual_odds, replace).with_value(*choice, own);
      } else if (is_one_of(name(), {"add", "sub"}) && is_one_of(other->name, {"add", "sub"})) {
        add("wrong-constant", fmt::format("the sign of {}: {}", in_words(step().views[2]), what),
            other->name, odds_of_a_constant, replace);
      } else {
        add("wrong-function", what, other->name, odds_of_a_function, replace);
      }
    }
  }

  // The stretches that a sum of `length` terms may have been cut to.
  static std::set<std::pair<size_t, size_t>> parts_of(size_t length) {
    std::set<std::pair<size_t, size_t>> parts;
    for (const size_t lost :
         {size_t{1}, length / 16, length / 8, length / 4, length / 2, length * 3 / 4, length - 1}) {
      if (lost > 0 && lost < length) parts.insert({{0, length - lost}, {lost, length}});
    }
    return parts;
  }

  // What a kernel's loop over blocks leaves over. A softmax gives those places no weight.
  void add_tails() {
    if (!program_.tile_axis || !is_one_of(name(), {"sum", "dot", "softmax"})) return;
    const size_t length = step().views[1].length;
    std::set<size_t> tails{1};
    for (size_t block = 2; block < length && block <= 4096; block *= 2)
      tails.insert({length % block, length % block == 0 ? block : 0});
    for (const size_t tail : tails) {
      if (tail == 0 || 2 * tail > length) continue;
      const std::string what = fmt::format("the last of the {} terms in a {}", length,
                                           name() == "dot" ? "product" : name());
      add("tail-skipped", what, fmt::format("tail {}", tail), usual_odds,
          [length, tail](ProgramEdit&, ProgramStep& step, double) {
            for (BufferView& view : step.views) view.length -= view.length == length ? tail : 0;
          })
          .with_value(static_cast<double>(tail));
    }
  }

  void add_ranges() {
    if (!is_one_of(name(), {"sum", "dot"})) return;
    const size_t length = step().views[1].length;
    for (const auto& [first, end] : parts_of(length)) {
      const RowRange part{first, end};
      const std::string what =
          fmt::format("only terms {} of the {} in a {}", lockstep::in_words(part), length, name());
      const auto narrow = [part](ProgramEdit&, ProgramStep& step, double) {
        for (BufferView& view :
             std::span(step.views).first(std::min<size_t>(3, step.views.size())).subspan(1)) {
          view.offset += part.begin * view.strides.back();
          view.length = part.size();
        }
      };
      add("partial-sum", what, what, usual_odds, narrow);
      if (name() != "sum") continue;
      add("partial-sum", what + ", and their mean", what + " mean", usual_odds,
          [narrow, at = at_,
           share = static_cast<double>(length) / static_cast<double>(part.size())](
              ProgramEdit& copy, ProgramStep& step, double) {
            narrow(copy, step, 0);
            copy.scale(step.views[0].buffer, at + 1, share);
          });
    }
  }

  // The name of the step that first reads this one's result.
  std::string_view next_use() const {
    for (const ProgramStep& later : std::span(program_.steps).subspan(at_ + 1)) {
      if (later.views.size() > 1 && later.views[1].buffer == step().views[0].buffer)
        return later.primitive->name;
    }
    return "";
  }

  void add_constant(size_t operand) {
    const BufferView& view = step().views[operand];
    const std::optional<double> scalar = scalar_in(operand);
    if (scalar && (*scalar == 0 || !std::isfinite(*scalar))) return;
    // A factor that could be moved past this step is tried where it has gone.
    if (!scalar && (is_one_of(name(), {"mul", "div", "neg", "sum", "dot", "pow"}) ||
                    !scaled_.insert(view.buffer).second))
      return;
    const auto set = [operand, scalar, at = at_](ProgramEdit& copy, ProgramStep& step,
                                                 double value) {
      if (!scalar) return copy.scale(step.views[operand].buffer, at, value);
      step.views[operand] = copy.constant(value, step.views[operand]);
    };
    const bool is_epsilon = scalar && name() == "add" && is_one_of(next_use(), {"rsqrt", "sqrt"});
    const bool is_base = scalar > 100 && name() == "pow" && operand == 1;
    const std::string what = scalar
                                 ? fmt::format("the constant in {}", name())
                                 : fmt::format("a factor on {}, before {}", in_words(view), name());
    const std::string tag = fmt::format("value {}", operand);
    (is_epsilon || is_base ? add(is_epsilon ? "norm-eps" : "rope-theta", "", tag, usual_odds, set)
                           : add("wrong-constant", what, tag, odds_of_a_constant, set))
        .fitted_around(scalar.value_or(1));
    if (is_epsilon && next_use() == "rsqrt") add_epsilon_outside_the_root(operand, *scalar);
  }

  // 1 / (sqrt(x) + e) is rsqrt((sqrt(x) + e)^2).
  void add_epsilon_outside_the_root(size_t operand, double own) {
    add("norm-eps", "it is added outside the root", "outside", usual_odds / 2,
        [operand, at = at_](ProgramEdit& copy, ProgramStep& step, double value) {
          const BufferView sum = step.views[0];
          const ProgramStep root{
              &primitive_named("sqrt"), step.shape, {sum, step.views[3 - operand]}};
          const ProgramStep square{&primitive_named("mul"), step.shape, {sum, sum, sum}};
          step.views = {sum, sum, copy.constant(value, sum)};
          copy.steps.insert(copy.steps.begin() + static_cast<ptrdiff_t>(at) + 1, square);
          copy.steps.insert(copy.steps.begin() + static_cast<ptrdiff_t>(at), root);
        })
        .fitted_around(own);
  }

  // In its place, a value of the same shape that another step reads.
  void add_other_operands(size_t operand) {
    constexpr size_t most = 8;
    const BufferView& own = step().views[operand];
    if (scalar_in(operand)) return;
    const auto place = [&](const BufferView& view) {
      return std::tuple(origin_of(view.buffer), view.offset, view.strides);
    };
    std::set seen{place(own)};
    for (size_t distance = 0; distance < 2 * program_.steps.size() && seen.size() <= most;
         ++distance) {
      const size_t index = distance % 2 == 0 ? at_ + distance / 2 : at_ - (distance + 1) / 2;
      if (index >= program_.steps.size() || program_.steps[index].shape != step().shape) continue;
      for (const BufferView& view : program_.steps[index].views) {
        const reference::Buffer& buffer = program_.buffers[view.buffer];
        if (view.length != own.length ||
            !(writers_[view.buffer] || buffer.input || buffer.weight) ||
            !seen.insert(place(view)).second)
          continue;
        const bool is_weight = program_.buffers[origin_of(view.buffer)].weight &&
                               program_.buffers[origin_of(own.buffer)].weight;
        add(is_weight ? "wrong-weight" : "wrong-input",
            fmt::format("{} takes {} in place of {}", name(), in_words(view), in_words(own)),
            fmt::format("operand {} {}", operand, seen.size()),
            is_weight ? usual_odds : odds_of_an_operand,
            [operand, view](ProgramEdit&, ProgramStep& step, double) {
              step.views[operand] = view;
            });
      }
    }
  }

  Suspect& suspect_;
  reference::BoundProgram bound_;
  const reference::Program& program_;
  size_t at_ = 0;
  size_t lead_up_ = 0;  // a hash of the steps so far, which the same code has in any op
  std::vector<std::optional<size_t>> writers_;  // by buffer, the latest step before this one
  std::set<size_t> scaled_;                     // buffers
};

}  // namespace

void in_steps(Suspect& suspect) {
  if (auto bound = reference::as_program(suspect.node.op, suspect.cols()))
    StepChanges(suspect, std::move(*bound)).add_all();
}

}  // namespace lockstep::generators
