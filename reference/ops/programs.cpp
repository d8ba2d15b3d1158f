#include "reference/ops/programs.hpp"

#include "base/error.hpp"

namespace lockstep::reference {

Operands operands_of_program(const BoundProgram& bound) {
  Operands operands{{{"program", std::string_view(bound.program->text)}}};
  for (size_t index = 0; index < bound.weights.size(); ++index) {
    std::vector<double>& values = operands.vectors[fmt::format("weight{}", index)];
    values.resize(bound.weights[index]->size());
    bound.weights[index]->read(0, 1, values);
  }
  return operands;
}

Matrix RowProgram::run(const Call& call, const Arithmetic& arithmetic) const {
  const Machine machine(bound, arithmetic);
  const size_t cols = bound.program->width_of(0) * arithmetic.planes();
  return call.by_row(cols, [&](size_t row, std::span<double> y) {
    const auto fill = [&](size_t input, size_t, std::span<double> values) {
      std::ranges::copy(call.input(input)[row], values.begin());
    };
    std::ranges::copy(machine.run(fill), y.begin());
  });
}

Matrix SequenceProgram::run(const Call& call, const Arithmetic& arithmetic) const {
  const Machine machine(bound, arithmetic);
  const size_t length = bound.program->length;
  Matrix y(call.rows, bound.program->width_of(0));
  call.for_each_history([&](std::span<const size_t> history) {
    if (history.size() > length)
      throw Error("the graph is for {} tokens, and a sequence has {}", length, history.size());
    const std::vector<double> result =
        machine.run([&](size_t input, size_t, std::span<double> values) {
          const Matrix& rows = call.input(input);
          for (size_t depth = 0; depth < length; ++depth)
            std::ranges::copy(rows[history[std::min(depth, history.size() - 1)]],
                              &values[depth * rows.cols]);
        });
    for (size_t depth = 0; depth < history.size(); ++depth) {
      if (history[depth] < call.rows.begin) continue;
      std::copy_n(&result[depth * y.cols], y.cols, y[history[depth]].begin());
    }
  });
  return y;
}

Matrix InputTensor::formula(const Call& /*call*/) {
  throw Error("an input of the graph cannot be computed");
}

Matrix Unknown::formula(const Call& /*call*/) const {
  throw Error("the model uses {}, which the reference does not know", unknown_op);
}

}  // namespace lockstep::reference
