#include "harness/replay/trial.hpp"

#include <algorithm>

#include "harness/trace/row_set.hpp"
#include "reference/codecs/scheme_rounding.hpp"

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

Trial::Trial(const reference::Node& of_graph, const Timeline& of_run, RowRange wanted,
             Numerics rounding, reference::Compute compute)
    : node(of_graph),
      timeline(of_run),
      rows(wanted),
      op(node.op),
      numerics(numerics_at(node, std::move(rounding))),
      compute_(compute) {}

void Trial::rearrange(size_t input, const std::function<Matrix(const Matrix&)>& change) {
  inputs[input] = keep(change(*inputs[input]));
  if (ties[input] != nullptr) ties[input] = keep(change(*ties[input]));
}

void Trial::change_input(size_t input, const std::function<void(Matrix&)>& change) {
  const Matrix& all = *inputs[input];
  Matrix values = reference::reads_other_rows(op, input) ? all : all.slice(rows);
  change(values);
  replace(input, std::move(values));
}

void Trial::change_result(std::function<void(Matrix&)> change) {
  needs_every_output = true;
  instead = [this, change = std::move(change)] {
    Matrix values = formula();
    change(values);
    return values;
  };
}

void Trial::move_positions(const std::function<int32_t(size_t)>& position_of) {
  moved_.emplace();
  for (size_t row = 0; row < rows.end; ++row) moved_->append({.position = position_of(row)});
}

void Trial::change_mask(const std::function<void(size_t, std::vector<size_t>&)>& change) {
  reference::KeyMask changed;
  for (size_t row = rows.begin; row < rows.end; ++row) {
    changed[row] = reference::visible_keys(*reference::attention_shape(op), call(), row).rows;
    change(row, changed[row]);
  }
  mask_ = std::move(changed);
}

Matrix Trial::evaluate() {
  if (instead) return wanted_of(instead());
  formula();
  return std::move(*result_);
}

const Matrix& Trial::formula() {
  if (result_) return *result_;
  if (reference::CodedWeight* weight = reference::large_weights(op);
      weight != nullptr && weight_scheme)
    *weight = reference::rounded_by(*weight_scheme, *weight);
  if (reference::CodedWeight* weight = reference::output_weights(op)) {
    const RowRange wanted = outputs && !needs_every_output ? *outputs : RowRange{0, weight->rows};
    reference::keep_outputs(op, wanted);
    if (misread) *weight = materialize(misread, wanted, weight->cols, weights_);
  }
  result_ = reference::evaluate(op, call());
  if (afterwards) afterwards(*result_);
  return *result_;
}

}  // namespace lockstep
