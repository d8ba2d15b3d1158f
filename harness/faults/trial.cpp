#include "harness/faults/trial.hpp"

#include <algorithm>

#include "harness/trace/row_set.hpp"

namespace lockstep {

Weight materialize(const Misreading& misread, RowRange outputs, size_t cols,
                   std::vector<float>& memory) {
  memory.clear();
  memory.reserve(outputs.size() * cols);
  for (const RowRange part : RowSet(outputs).parts(cols)) {
    const Matrix values = misread(part);
    memory.insert(memory.end(), values.values.begin(), values.values.end());
  }
  return {WeightType::F32, outputs.size(), cols, std::as_bytes(std::span(memory)).data()};
}

Trial::Trial(const reference::Node& node, const Timeline& of_run, RowRange wanted,
             Numerics rounding, reference::Compute compute)
    : site(node.site),
      timeline(of_run),
      rows(wanted),
      op(node.op),
      numerics(std::move(rounding)),
      compute_(compute) {}

void Trial::rearrange(size_t input, const std::function<Matrix(const Matrix&)>& change) {
  inputs[input] = keep(change(*inputs[input]));
  if (ties[input] != nullptr) ties[input] = keep(change(*ties[input]));
}

void Trial::move_positions(const std::function<int32_t(size_t)>& position_of) {
  moved_.emplace();
  for (size_t row = 0; row < rows.end; ++row) moved_->append({.position = position_of(row)});
}

void Trial::settle_weights(reference::Linear& product) {
  const RowRange wanted = outputs.value_or(RowRange{0, product.weight.rows});
  if (outputs && !product.bias.empty()) {
    const std::vector<double> all = product.biases();
    biases_.assign(&all[wanted.begin], &all[wanted.begin] + wanted.size());
    product.bias = {WeightType::F32, 1, wanted.size(), std::as_bytes(std::span(biases_)).data()};
  }
  const Weight weight = product.weight;
  product.weight =
      misread ? materialize(misread, wanted, weight.cols, weights_)
              : Weight{weight.type, wanted.size(), weight.cols, weight.row(wanted.begin).data()};
}

Matrix Trial::evaluate() {
  if (auto* product = std::get_if<reference::Linear>(&op)) settle_weights(*product);
  Matrix result = reference::evaluate(op, call());
  if (afterwards) afterwards(result);
  return result;
}

}  // namespace lockstep
