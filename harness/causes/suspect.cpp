#include "harness/causes/suspect.hpp"

#include <fmt/format.h>

namespace lockstep {

const reference::Op& Suspect::fused_op(size_t of_node) const {
  return lifted.contains(of_node) ? lifted.at(of_node).op : graph[of_node].op;
}

Hypothesis Suspect::make(std::string_view fault, std::string what, Alteration change) const {
  return {&fault_named(fault), std::move(what), {{index, std::move(change)}}};
}

Hypothesis& Suspect::add(std::string_view fault, std::string what, Alteration change) {
  return add(make(fault, std::move(what), std::move(change)));
}

// The node keeps its own op for the noise, which follows the types that the model computes in.
Hypothesis& Suspect::add_to_fused(std::string_view fault, std::string what, Alteration change) {
  if (!lifted.contains(index)) return add(fault, std::move(what), std::move(change));
  const auto run_fused = [&fused = lifted.at(index), change = std::move(change)](Trial& trial) {
    Trial inner(trial.node, trial.timeline, trial.rows, trial.numerics, trial.call().compute);
    inner.op = fused.op;
    inner.value = trial.value;
    for (const reference::FusedInput& one : fused.inputs)
      inner.inputs.push_back(inner.keep(one.values(trial.rows, trial.read)));
    inner.ties.resize(inner.inputs.size());
    change(inner);
    Matrix values = inner.evaluate();
    // The change may move what f32 loses, such as a large angle's last bits, to other columns.
    trial.more_noise =
        [noise = reference::pick_columns(predict_noise(inner.op, inner.call(), values, Numerics()),
                                         fused.columns)](const Matrix&) { return noise; };
    Matrix is_unsure(values.rows, values.cols);
    for (const size_t place : inner.unsure) is_unsure.values[place] = 1;
    is_unsure = reference::pick_columns(std::move(is_unsure), fused.columns);
    for (size_t place = 0; place < is_unsure.values.size(); ++place) {
      if (is_unsure.values[place] != 0) trial.unsure.push_back(place);
    }
    return reference::pick_columns(std::move(values), fused.columns);
  };
  return add(fault, std::move(what), [run_fused](Trial& trial) {
    trial.instead = [&trial, run_fused] { return run_fused(trial); };
  });
}

std::string name_of(const reference::Node& node) {
  if (!node.is_site) {
    return node.site.layer == no_layer
               ? "an unnamed value"
               : fmt::format("an unnamed value in layer {}", node.site.layer);
  }
  std::string name = node.site.path();
  std::ranges::replace(name, '/', '.');
  return name;
}

std::string in_words(RowRange range) {
  if (range.size() == 1) return std::to_string(range.begin);
  return fmt::format("{}-{}", range.begin, range.end - 1);
}

std::vector<double> geometric(double low, double high, double factor) {
  std::vector values{low};
  while (values.back() < high) values.push_back(values.back() * factor);
  return values;
}

}  // namespace lockstep
