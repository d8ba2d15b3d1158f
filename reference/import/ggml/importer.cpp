#include "reference/import/ggml/importer.hpp"

#include <bit>
#include <set>

#include "base/named.hpp"
#include "reference/tensor/extents.hpp"

namespace lockstep::reference::ggml {
namespace {

using Kind = Value::Kind;

Value apply_rule(Importer& in) {
  for (const auto rules : {attention_rules(), state_rules(), weighted_rules(), row_rules()}) {
    const Rule* rule = find_named(rules, in.entry().op);
    if (const auto value = rule != nullptr ? rule->apply(in) : std::nullopt) return *value;
  }
  throw NotKnown("ggml's {}", in.entry().op);
}

// llama.cpp turns Q, K and V by such a matrix before it quantises them.
bool is_rotation(const Entry& leaf) {
  return leaf.holds == "rotation" || leaf.name.ends_with("_rot");
}

CodedWeight hadamard_matrix(const View& view) {
  const size_t size = view.shape[0];
  Importer::require(std::has_single_bit(size) && view.size() == size * size);
  return tabulated(size, size, [size](size_t row, size_t column) {
    return (std::popcount(row & column) % 2 == 0 ? 1 : -1) / std::sqrt(size);
  });
}

}  // namespace

Graph Importer::run() && {
  while (values_.size() < entries.size()) {
    concerning(fmt::format("node {} ({})", values_.size(), entry().op), [&] {
      const size_t first_new = graph_.size();
      Value value;
      try {
        value = entry().op == "NONE" ? value_of_leaf() : apply_rule(*this);
      } catch (const NotKnown& gap) {
        value = {Kind::Rows, add(Unknown{gap.what()}, {}, entry().shape)};
      }
      if (value.kind == Kind::Ranking) ranked_by_[value.index] = values_.size();
      if (value.kind == Kind::Rows && !entry().site.empty()) {
        if (value.index < first_new || value.index + 1 < graph_.size()) {
          Sketch sketch;
          const auto same = load(sketch, {value, View::dense({width_of(value.index), 1, 1, 1})});
          value.index = add(std::move(sketch), same);
        }
        make_site(value.index, entry());
      }
      values_.push_back(value);
    });
  }
  if (graph_.empty() || graph_.back().site != Site{sites::logits})
    throw Error("its last node must give the logits");
  std::set<Site> taken;
  for (const Node& node : graph_) {
    if (!taken.insert(node.site).second) throw Error("'{}' comes twice", node.site.path());
  }
  return std::move(graph_);
}

void Importer::make_site(size_t node, const Entry& of) {
  Node& own = graph_[node];
  own.site = parse_open_site(of.layer ? fmt::format("layers/{}/{}", *of.layer, of.site) : of.site);
  if (own.site.name.is_input() || own.site.layout() != SiteLayout::Flat)
    throw Error("a site cannot be called '{}'", of.site);
  own.is_site = true;
  if (own.site.name.is_built_in()) own.type.axes = {{.size = width_of(node)}};
}

Value Importer::value_of_leaf() const {
  const auto stored = store_.tensors.find(entry().name);
  if (stored == store_.tensors.end()) {
    if (entry().holds == "weights")
      throw Error("tensor '{}' is missing from the model", entry().name);
    return {entry().holds == "cache" ? Kind::Cache : Kind::Input, values_.size()};
  }
  const StoredTensor& tensor = stored->second;
  if (tensor.type == nullptr) {
    throw Error("tensor '{}' has weight type {}, which is not supported (supported: {})",
                entry().name, tensor.type_name, list_names(weight_types));
  }
  if (count_of(tensor.shape) != count_of(entry().shape))
    throw Error("tensor '{}' has another size in the model", entry().name);
  return {Kind::Weight, values_.size()};
}

Operand Importer::source(const Entry& of, size_t slot) const {
  if (!has_source(of, slot)) throw NotKnown("ggml's {} on an empty tensor", of.op);
  return {values_[of.sources[slot]->entry], of.sources[slot]->view};
}

CodedWeight Importer::matrix_of(const Operand& weight) const {
  if (weight.value.kind == Kind::Input && is_rotation(entries[weight.value.index]))
    return hadamard_matrix(weight.view);
  if (weight.value.kind != Kind::Weight || !weight.view.is_dense())
    throw NotKnown("ggml's {} on anything but a stored matrix", entry().op);
  const StoredTensor& tensor = store_.tensors.find(entries[weight.value.index].name)->second;
  const size_t cols = weight.view.shape[0];
  require(cols % tensor.type->block_values == 0 &&
          weight.view.offset % tensor.type->block_values == 0);
  CodedWeight matrix = Weight{tensor.type->type, weight.view.size() / cols, cols,
                              tensor.data + bytes_for(tensor.type->type, weight.view.offset)};
  // A product's first setting is the least precision of its sum: 10 for f32, and 15 for bf16, which
  // every backend then sums in f32.
  matrix.makeup.needs_f32_sum = entry().integer(0) == 10 || entry().integer(0) == 15;
  return matrix;
}

size_t Importer::choice_of(const Operand& ranking) {
  const size_t count = ranking.view.shape[0];
  if (ranking.view.offset != 0 || ranking.view.size() != count || !ranking.view.is_dense())
    throw NotKnown("a part of a ranking other than its start");
  require(count <= width_of(ranking.value.index));
  const auto [choice, is_new] = choices_.try_emplace({ranking.value.index, count});
  if (is_new) {
    choice->second = add(Choose{count}, {ranking.value.index}, {count, 1, 1, 1}, Dtype::Integer);
    const Entry& sorter = entries[ranked_by_.at(ranking.value.index)];
    if (!sorter.site.empty()) make_site(choice->second, sorter);
  }
  return choice->second;
}

size_t Importer::node_of(const Operand& operand) {
  if (operand.value.kind == Kind::Ranking) return choice_of(operand);
  if (operand.value.kind == Kind::Rows && operand.view.is_dense() &&
      operand.view.size() == width_of(operand.value.index) && operand.view.offset == 0)
    return operand.value.index;
  Sketch sketch;
  const Sketch::Tensor values = load(sketch, operand);
  return add(std::move(sketch), values);
}

Sketch::Tensor Importer::load(Sketch& sketch, const Operand& operand) {
  const auto of_node = [&](size_t node, const View& view) {
    return sketch.input(node, width_of(node), graph_[node].type.dtype, view);
  };
  if (operand.value.kind == Kind::Rows) return of_node(operand.value.index, operand.view);
  if (operand.value.kind == Kind::Ranking)
    return of_node(choice_of(operand), View::dense(operand.view.shape));
  if (operand.value.kind == Kind::Weight) {
    const CodedWeight whole =
        matrix_of({operand.value, View::dense(entries[operand.value.index].shape)});
    return sketch.values(whole.decode({0, whole.rows}).values, operand.view);
  }
  if (operand.value.kind == Kind::Input && operand.view.size() == 1) {
    const Entry& input = entries[operand.value.index];
    if (input.holds == "tokens") return of_node(given(Given::What::Tokens), {});
    if (input.holds == "positions") return of_node(given(Given::What::Positions), {});
    if (input.holds == "values" && !input.by_position.empty()) {
      const auto table =
          sketch.values(input.by_position, View::dense({input.by_position.size(), 1, 1, 1}));
      return sketch.along("take", 1, {table, of_node(given(Given::What::Positions), {})});
    }
  }
  throw NotKnown("ggml's {} on {}", entry().op,
                 operand.value.kind == Kind::Input ? "an input of another kind" : "a cache");
}

size_t Importer::add(Op op, std::vector<size_t> inputs, const Extents& shape, Dtype dtype) {
  constexpr size_t widest_row = size_t{1} << 27;
  const size_t heads = count_of(shape, widest_row) / shape[0];
  const RowShape row =
      heads > 1 && shape[0] > 1 ? RowShape{heads, shape[0]} : RowShape{0, heads * shape[0]};
  const int layer = entry().layer ? static_cast<int>(*entry().layer) : no_layer;
  graph_.push_back({.site = {SiteName(fmt::format("node {}", graph_.size())), layer},
                    .op = std::move(op),
                    .inputs = std::move(inputs),
                    .type = TensorType::of(row, dtype),
                    .is_site = false});
  return graph_.size() - 1;
}

size_t Importer::add(Sketch sketch, const Sketch::Tensor& result, Dtype dtype) {
  std::vector<size_t> inputs = sketch.nodes();
  return add(RowProgram{std::move(sketch).finish(result, dtype, Json(entry().op).dump())},
             std::move(inputs), result.view.shape, dtype);
}

size_t Importer::given(Given::What what) {
  if (!given_.contains(what)) given_[what] = add(Given{what}, {}, {1, 1, 1, 1}, Dtype::Integer);
  return given_[what];
}

}  // namespace lockstep::reference::ggml
