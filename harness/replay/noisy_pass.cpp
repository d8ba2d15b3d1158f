#include "harness/replay/noisy_pass.hpp"

#include "base/progress.hpp"
#include "harness/replay/op_replay.hpp"
#include "harness/trace/row_set.hpp"

namespace lockstep {
namespace {

// An engine rounds its inputs to its own precision.
Ensemble as_given(const NoisyPass& pass, const reference::Node& node, RowRange rows) {
  Ensemble values{pass.inputs->read(node.site, rows), {}};
  if (node.type.dtype == reference::Dtype::Integer) return values;
  values.noisy.assign(pass.noisy_runs, values.exact);
  for (Matrix& run : values.noisy) {
    for (double& value : run.values)
      value = round_to(pass.numerics.precision, static_cast<float>(value));
  }
  return values;
}

}  // namespace

void NoisyPass::run(const std::vector<bool>& wanted,
                    const std::function<void(size_t, const Ensemble&)>& take) const {
  std::vector<bool> is_needed = wanted;
  for (size_t index = graph.size(); index-- > 0;) {
    for (const size_t input : graph[index].inputs)
      is_needed[input] = is_needed[input] || is_needed[index];
  }
  const std::vector<size_t> last_readers = reference::last_readers(graph);
  std::vector<Ensemble> live(graph.size());
  for (size_t index = 0; index < graph.size(); ++index) {
    throw_if_interrupted();
    const reference::Node& node = graph[index];
    OpReplay op = OpReplay::of_node(graph, index, timeline, numerics, engines_order, compute);
    op.noisy_runs = noisy_runs;
    op.rounds_every_run = rounds_every_run;
    for (const size_t input : node.inputs) op.inputs.push_back(&live[input]);
    const RowSet rows({0, is_needed[index] ? timeline.size() : 0});
    for (const RowRange part : rows.parts(node.type.row(timeline.longest()).cols())) {
      const Ensemble values = reference::is_input(node.op) && inputs != nullptr
                                  ? as_given(*this, node, part)
                                  : op.unseen(part, index);
      if (wanted[index]) take(index, values);
      if (last_readers[index] != index) live[index].append(values);
    }
    for (const size_t input : node.inputs) {
      if (last_readers[input] == index) live[input] = {};
    }
  }
}

}  // namespace lockstep
