#include "harness/conversion/folders.hpp"

#include "base/error.hpp"
#include "base/progress.hpp"
#include "harness/conversion/values.hpp"
#include "reference/codecs/assembled_weight.hpp"
#include "reference/tensor/extents.hpp"

namespace lockstep {
namespace {

using reference::Checkpoint;
using reference::CodedWeight;

struct NamedTensor {
  std::string name;
  std::vector<size_t> shape;
  const reference::QuantisedTensor* quantised = nullptr;
  const StoredTensor* stored = nullptr;

  // With its last axis as a row, after the last two are exchanged if that is asked for.
  CodedWeight values(bool is_transposed) const {
    using reference::AssembledWeight;
    const auto flat = concerning(fmt::format("tensor '{}'", name), [&] {
      return quantised != nullptr ? std::make_shared<AssembledWeight>(name, quantised->values)
                                  : std::make_shared<AssembledWeight>(name, *stored);
    });
    const size_t cols = shape.empty() ? 1 : shape.back();
    if (!is_transposed) return reference::WeightView(flat, 0, {flat->size()}, {1}).as_matrix(cols);
    const size_t rows = shape[shape.size() - 2];
    const size_t count = flat->size() / (rows * cols);
    return (count == 1
                ? reference::WeightView(flat, 0, {cols, rows}, {1, cols})
                : reference::WeightView(flat, 0, {count, cols, rows}, {rows * cols, 1, cols}))
        .as_matrix(rows);
  }
};

// Layers come in order. transformers saves a model with or without the prefix of its body.
using TensorKey = std::pair<int, std::string>;

std::map<TensorKey, NamedTensor> tensors_of(const Checkpoint& checkpoint) {
  std::map<TensorKey, NamedTensor> all;
  const auto add = [&](const NamedTensor& tensor) {
    all[{reference::layer_in_name(tensor.name).value_or(no_layer),
         reference::without_wrappers(tensor.name)}] = tensor;
  };
  for (const auto& [name, tensor] : checkpoint.store.tensors) {
    if (!checkpoint.is_a_part(name) && std::ranges::count(tensor.shape, 0) == 0)
      add({name, tensor.shape, nullptr, &tensor});
  }
  for (const auto& [name, tensor] : checkpoint.quantised()) add({name, tensor.shape, &tensor});
  return all;
}

std::vector<size_t> with_last_axes_exchanged(std::vector<size_t> shape) {
  if (shape.size() > 1) std::swap(shape.back(), shape[shape.size() - 2]);
  return shape;
}

// GPT-2 holds its matrices as [in, out], and a quantised one is [out, in]. The oblong ones show
// that.
bool holds_inputs_first(const std::map<TensorKey, NamedTensor>& source,
                        const std::map<TensorKey, NamedTensor>& conversion) {
  bool has_one = false;
  for (const auto& [key, b] : conversion) {
    const auto a = source.find(key);
    if (b.quantised == nullptr || a == source.end() || key.first == no_layer ||
        b.shape == with_last_axes_exchanged(b.shape))
      continue;
    if (a->second.shape == b.shape) return false;
    has_one = true;
  }
  return has_one;
}

// Old checkpoints saved tables that transformers works out from the configuration.
bool is_worked_out(const NamedTensor& tensor) {
  return tensor.name.ends_with("inv_freq") || tensor.name.ends_with(".attn.bias") ||
         tensor.name.ends_with(".masked_bias") || tensor.name.ends_with("position_ids");
}

}  // namespace

std::vector<reference::NamedWeight> stored_weights(const Checkpoint& checkpoint) {
  std::vector<reference::NamedWeight> all;
  for (const auto& [key, one] : tensors_of(checkpoint)) {
    if (!is_worked_out(one)) all.push_back({one.name, one.values(false), one.values(false)});
  }
  std::ranges::stable_partition(all, [](const auto& one) { return !one.name.ends_with("bias"); });
  return all;
}

bool have_one_layout(const Checkpoint& source, const Checkpoint& conversion) {
  const auto ours = tensors_of(source);
  const auto theirs = tensors_of(conversion);
  const auto has_its_own = [](const auto& one, const auto& other, const Checkpoint& checkpoint) {
    return std::ranges::any_of(one, [&](const auto& entry) {
      return !other.contains(entry.first) && !is_worked_out(entry.second) &&
             !checkpoint.is_idle_bias(entry.second.name);
    });
  };
  return !has_its_own(ours, theirs, source) || !has_its_own(theirs, ours, conversion);
}

void compare_by_name(const Checkpoint& source, const Checkpoint& conversion,
                     const reference::Adapter* adapter, size_t threads,
                     reports::ModelComparison& comparison) {
  const auto ours = tensors_of(source);
  auto theirs = tensors_of(conversion);
  const bool is_inputs_first = holds_inputs_first(ours, theirs);
  Progress progress("comparing weights");
  for (const auto& [key, a] : ours) {
    progress.update(static_cast<double>(comparison.compared_tensors) /
                    static_cast<double>(ours.size()));
    const auto found = theirs.extract(key);
    if (found.empty()) {
      if (!is_worked_out(a))
        comparison.differences.push_back({"tensor", a.name, "missing", "A has it"});
      continue;
    }
    const NamedTensor& b = found.mapped();
    const bool is_matrix_of_layer = a.shape.size() > 1 && key.first != no_layer;
    const bool turns_a =
        is_matrix_of_layer && a.quantised == nullptr &&
        (b.quantised != nullptr ? is_inputs_first || b.quantised->was_transposed
                                : adapter != nullptr && adapter->stores_inputs_first());
    const bool turns_b = turns_a && b.quantised == nullptr;
    if ((turns_a != turns_b ? with_last_axes_exchanged(a.shape) : a.shape) != b.shape) {
      comparison.differences.push_back(
          {"tensor", b.name, "wrong shape",
           fmt::format("its shape is [{}] where A has [{}]", fmt::join(b.shape, ", "),
                       fmt::join(a.shape, ", "))});
      continue;
    }
    const CodedWeight of_a =
        adapter != nullptr ? adapter->applied_to(a.values(turns_a)) : a.values(turns_a);
    const ValuePair::Result result =
        ValuePair(of_a, b.values(turns_b), a.values(false), b.values(false)).compare({threads});
    result.add_to(comparison, b.name);
  }
  if (adapter != nullptr) adapter->require_all_applied();
  for (const auto& [key, b] : theirs) {
    if (!is_worked_out(b) && !conversion.is_idle_bias(b.name))
      comparison.differences.push_back({"tensor", b.name, "unexpected", "A has no such tensor"});
  }
}

void compare_parameters(const std::vector<reference::NamedWeight>& source,
                        const std::vector<reference::NamedWeight>& conversion, size_t threads,
                        reports::ModelComparison& comparison) {
  std::map<std::string, const reference::NamedWeight*> theirs;
  for (const reference::NamedWeight& b : conversion)
    theirs[reference::without_wrappers(b.name)] = &b;
  Progress progress("comparing weights");
  for (const reference::NamedWeight& a : source) {
    progress.update(static_cast<double>(comparison.compared_tensors) /
                    static_cast<double>(source.size()));
    const auto found = theirs.extract(reference::without_wrappers(a.name));
    if (found.empty()) {
      comparison.differences.push_back({"tensor", a.name, "missing", "A has it"});
    } else if (const CodedWeight& b = found.mapped()->values;
               b.rows != a.values.rows || b.cols != a.values.cols) {
      comparison.differences.push_back({"tensor", a.name, "wrong shape",
                                        fmt::format("it has {} rows of {} where A has {} of {}",
                                                    b.rows, b.cols, a.values.rows, a.values.cols)});
    } else {
      ValuePair(a.values, b, a.stored, found.mapped()->stored, a.adds_one ? 1 : 0)
          .compare({threads})
          .add_to(comparison, a.name);
    }
  }
  for (const auto& [name, b] : theirs)
    comparison.differences.push_back({"tensor", b->name, "unexpected", "A has no such tensor"});
}

}  // namespace lockstep
