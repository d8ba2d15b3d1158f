// A product that misreads its matrix, the parts of a quantised one, or an adapter.

#include "harness/causes/generators/generators.hpp"
#include "harness/causes/misread_weights.hpp"
#include "reference/codecs/slips.hpp"

namespace lockstep::generators {
namespace {

using reference::CodedWeight;
using reference::output_weights;

void add_misread(Suspect& suspect, const Weight& tensor) {
  const auto add = [&](std::string_view fault, Matrix (*read)(const Weight&, RowRange)) {
    suspect.add(fault, "", [=](Trial& trial) { trial.misread = std::bind_front(read, tensor); });
  };
  add("weight-transposed", read_transposed);
  if (has_split_nibbles(tensor.type)) add("dequant-nibble-order", read_nibbles_as_neighbours);
  if (has_zero_point(tensor.type)) add("dequant-offset", read_without_zero_point);
}

// The update counts `trial.value` times.
void scale_update(Trial& trial) {
  CodedWeight& weight = *output_weights(trial.op);
  const auto update = weight.makeup.update;
  const auto decode = [update, merged = weight.whole(), factor = trial.value](RowRange rows) {
    Matrix values = update->base.decode(rows);
    const Matrix all = merged.decode(rows);
    for (size_t i = 0; i < values.values.size(); ++i)
      values.values[i] += factor * (all.values[i] - values.values[i]);
    return values;
  };
  weight = reference::computed(update->base.rows, update->base.cols, decode).part(weight.place());
  weight.makeup.update = update;
}

// 0 is among them, which a fit on a scale of logarithms would never reach.
void add_factors_on_update(Suspect& suspect, size_t rank) {
  std::vector<double> factors{0, std::sqrt(rank), 1 / std::sqrt(rank)};
  for (const double factor : geometric(1.0 / 64, 64, 2)) {
    if (factor != 1 && std::ranges::count(factors, factor) == 0) factors.push_back(factor);
  }
  for (const double factor : factors)
    suspect.add("adapter-scale", "", scale_update).with_value(factor, 1);
}

}  // namespace

void in_stored_weights(Suspect& suspect) {
  const CodedWeight* weight = output_weights(suspect.node.op);
  if (weight == nullptr) return;
  if (const auto tensor = weight->as_tensor()) add_misread(suspect, *tensor);
  for (const Slip& slip : slips()) {
    if (slip.misread(*weight).empty()) continue;
    suspect.add(slip.kind.fault, std::string(slip.detail), [&slip](Trial& trial) {
      *output_weights(trial.op) = slip.misread(*output_weights(trial.op));
    });
  }
  if (const auto& update = weight->makeup.update) add_factors_on_update(suspect, update->down.rows);
}

}  // namespace lockstep::generators
