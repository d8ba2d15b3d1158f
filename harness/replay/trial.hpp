#pragma once

#include <deque>
#include <functional>

#include "harness/numerics/noise.hpp"

namespace lockstep {

// A weight's rows as a faulty engine reads them.
using Misreading = std::function<Matrix(RowRange)>;

// The rows `outputs` of a weight, as f32 values in `memory`.
Weight materialize(const Misreading& misread, RowRange outputs, size_t cols,
                   std::vector<float>& memory);

// A reference op about to be evaluated, which a hypothesis may change first.
class Trial {
 public:
  Trial(const reference::Node& of_graph, const Timeline& of_run, RowRange wanted, Numerics rounding,
        reference::Compute compute);
  Trial(const Trial&) = delete;
  Trial& operator=(const Trial&) = delete;

  const reference::Node& node;
  const Timeline& timeline;
  const RowRange rows;
  reference::Op op;
  Numerics numerics;
  std::vector<const Matrix*> inputs;
  Ties ties;
  const Timeline* other_stream = nullptr;
  std::optional<size_t> run;  // the noisy one that the inputs are of

  // For a hypothesis: its parameter, and the values that another node has in this run.
  double value = NAN;
  std::function<Matrix(size_t node, RowRange rows)> read;

  // For a product: only these outputs are computed, and from these weights if there are any.
  std::optional<RowRange> outputs;
  bool needs_every_output = false;  // `instead` gives them all, and `outputs` are picked from those
  Misreading misread;
  std::optional<reference::Scheme> weight_scheme;  // by which the engine has quantised its weights

  std::function<void(Matrix&)> afterwards;  // changes the result
  std::vector<size_t> unsure;               // values of the result that may be anything
  // Gives the result in place of the op, and may call formula(). The noise is the op's own, and
  // grows with the distance from its result.
  std::function<Matrix()> instead;

  // The result is rounded in a way that cannot be predicted. This gives the noise that that adds.
  std::function<Matrix(const Matrix& result)> more_noise;

  const Matrix* keep(Matrix values) { return &owned_.emplace_back(std::move(values)); }
  // Replaces an input, and its ties with it.
  void rearrange(size_t input, const std::function<Matrix(const Matrix&)>& change);
  void replace(size_t input, Matrix values) { inputs[input] = keep(std::move(values)); }
  // Gives change(values) in place of an input, of which it gets only the rows that the op reads.
  void change_input(size_t input, const std::function<void(Matrix&)>& change);
  // Gives change(values) in place of the op's result, of which it gets every column.
  void change_result(std::function<void(Matrix&)> change);
  void move_positions(const std::function<int32_t(size_t row)>& position_of);
  // change(row, keys) edits the keys that each row attends to.
  void change_mask(const std::function<void(size_t row, std::vector<size_t>& keys)>& change);

  reference::Call call() const {
    return {moved_ ? *moved_ : timeline,      rows,        inputs, compute_,
            mask_.empty() ? nullptr : &mask_, other_stream};
  }
  // Only once.
  Matrix evaluate();
  // Leaves `op` as it was evaluated.
  const Matrix& formula();
  // The columns that are wanted, of a matrix as wide as formula()'s.
  Matrix wanted_of(const Matrix& values) const {
    return needs_every_output && outputs ? values.columns(*outputs) : values;
  }

 private:
  reference::Compute compute_;
  std::optional<Timeline> moved_;
  std::optional<Matrix> result_;
  std::deque<Matrix> owned_;
  std::vector<float> weights_;
  reference::KeyMask mask_;
};

using Alteration = std::function<void(Trial&)>;

}  // namespace lockstep
