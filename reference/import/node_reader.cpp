#include "reference/import/node_reader.hpp"

#include "base/named.hpp"
#include "reference/import/program_reader.hpp"
#include "reference/ops/as_program.hpp"
#include "reference/tensor/extents.hpp"

namespace lockstep::reference {
namespace {

// A node whose op is still to be read.
struct Draft {
  const Json& entry;
  const NodeSources& sources;
  RowShape shape;
  std::vector<size_t> widths;  // of the inputs

  void require(bool fits) const {
    if (!fits) throw Error("its op does not fit the sizes of its inputs, weights and result");
  }
  CodedWeight matrix(const std::string& key, size_t cols) const {
    return sources.view_in(field<Json>(entry, key)).as_matrix(cols);
  }
  CodedWeight vector_if_any(const std::string& key, size_t size) const {
    if (!has_field(entry, key)) return {};
    CodedWeight values = matrix(key, size);
    require(values.rows == 1);
    return values;
  }
};

Op read_given(const Draft& draft) {
  using enum Given::What;
  constexpr auto kinds = std::to_array<Choice<Given::What>>(
      {{"tokens", Tokens}, {"positions", Positions}, {"last_positions", LastPositions}});
  draft.require(draft.shape.cols() == 1);
  return Given{require_named(kinds, field<std::string>(draft.entry, "what"), "input").value};
}

Op read_lookup(const Draft& draft) {
  draft.require(draft.shape.cols() % draft.widths[0] == 0);
  return Lookup{draft.matrix("table", draft.shape.cols() / draft.widths[0])};
}

Op read_linear(const Draft& draft) {
  const Linear op{.weight = draft.matrix("weight", draft.widths[0]),
                  .bias = draft.vector_if_any("bias", draft.shape.cols()),
                  .cap = field(draft.entry, "cap", 0.0),
                  .scale = field(draft.entry, "scale", 1.0)};
  draft.require(op.weight.rows == draft.shape.cols());
  return op;
}

Op read_indexed_linear(const Draft& draft) {
  const size_t slots = draft.widths[1];
  draft.require(draft.shape.heads == slots && draft.widths[0] % slots == 0);
  const IndexedLinear op{draft.matrix("weight", draft.widths[0] / slots), draft.shape.width};
  draft.require(op.matrices.rows % op.outputs == 0);
  return op;
}

Op read_choose(const Draft& draft) {
  draft.require(draft.shape.cols() <= draft.widths[0]);
  return Choose{draft.shape.cols()};
}

Op read_attention(const Draft& draft) {
  const Json& entry = draft.entry;
  const size_t heads = draft.shape.heads;
  const auto kv_heads = field<size_t>(entry, "kv_heads");
  draft.require(heads > 0 && kv_heads > 0 && heads % kv_heads == 0 && draft.widths[0] % heads == 0);
  const CodedWeight sinks = draft.vector_if_any("sinks", heads);
  const AttentionShape shape{.heads = heads,
                             .kv_heads = kv_heads,
                             .head_dim = draft.widths[0] / heads,
                             .scale = field<double>(entry, "scale"),
                             .cap = field(entry, "cap", 0.0),
                             .window = field<size_t>(entry, "window", 0),
                             .chunk = field<size_t>(entry, "chunk", 0),
                             .other_value_dim = draft.shape.width,
                             .sinks = sinks.empty() ? std::vector<double>() : sinks.row(0)};
  draft.require(draft.widths[1] == kv_heads * shape.head_dim &&
                draft.widths[2] == kv_heads * shape.value_dim());
  return Attention{shape};
}

Op read_program_op(const Draft& draft) {
  const NodeSources& sources = draft.sources;
  const auto index = index_in(draft.entry, "program", sources.programs.size());
  if (!index) throw Error("'program' is missing");
  BoundProgram bound{sources.programs[*index], {}};
  for (const size_t weight : field<std::vector<size_t>>(draft.entry, "weights")) {
    if (weight >= sources.weights.size()) throw Error("there is no weight {}", weight);
    bound.weights.push_back(sources.weights[weight]);
  }
  const Program& program = *bound.program;
  draft.require(program.width_of(0) == draft.shape.cols());
  for (size_t i = 0; i < program.buffers.size(); ++i) {
    const auto& [size, dtype, values, input, weight, tile_stride] = program.buffers[i];
    draft.require(!input ||
                  (*input < draft.widths.size() && draft.widths[*input] == program.width_of(i)));
    draft.require(!weight ||
                  (*weight < bound.weights.size() && bound.weights[*weight]->size() == size));
  }
  return op_of(bound);
}

struct OpReader {
  std::string_view name;
  std::optional<size_t> inputs;  // a program has any number
  Op (*read)(const Draft&);
};

constexpr auto op_readers = std::to_array<OpReader>({
    {"given", 0, read_given},
    {"input", 0, [](const Draft&) -> Op { return InputTensor{}; }},
    {"lookup", 1, read_lookup},
    {"linear", 1, read_linear},
    {"indexed_linear", 2, read_indexed_linear},
    {"choose", 1, read_choose},
    {"attention", 3, read_attention},
    {"program", {}, read_program_op},
    {"unknown", 0,
     [](const Draft& draft) -> Op { return Unknown{field<std::string>(draft.entry, "name")}; }},
});

std::optional<SiteKind> role_of(const Json& entry, std::string_view op) {
  using enum SiteKind;
  if (op == "choose" && has_field(entry, "role")) return ExpertChoice;
  constexpr auto roles = std::to_array<Choice<SiteKind>>({{"expert_scores", ExpertScores},
                                                          {"expert_weights", ExpertWeights},
                                                          {"experts_out", ExpertsOut},
                                                          {"shared_expert", SharedExpert},
                                                          {"experts_sum", ExpertsSum}});
  const auto* role = find_named(roles, field<std::string>(entry, "role", ""));
  return role != nullptr ? std::optional(role->value) : std::nullopt;
}

TensorType type_of(const Json& entry, RowShape shape) {
  TensorType type = TensorType::of(shape, read_dtype(entry));
  if (!has_field(entry, "shape")) return type;
  const auto sizes = field<std::vector<size_t>>(entry, "shape");
  const WholeShape whole{sizes, index_in(entry, "row_axis", sizes.size()),
                         field(entry, "axes", std::vector<std::string>()),
                         field<size_t>(entry, "head_width", 0)};
  type.whole = whole;
  if (count_of(whole.sizes) / (whole.row_axis ? whole.sizes[*whole.row_axis] : 1) != shape.cols())
    throw Error("its shape does not fit its heads and width");
  if (sizes.empty() || (!whole.names.empty() && whole.names.size() != sizes.size()) ||
      sizes.back() % std::max<size_t>(whole.head_width, 1) != 0)
    throw Error("its shape does not fit its axes or its head_width");
  return type;
}

Site site_of(const Json& entry, const NodeSources& sources, size_t index) {
  const auto layer = index_in(entry, "layer", sources.layers);
  if (!has_field(entry, "site"))
    return {SiteName(fmt::format("node {}", index)), layer ? static_cast<int>(*layer) : no_layer};
  const auto name = field<std::string>(entry, "site");
  const Site site = parse_open_site(layer ? fmt::format("layers/{}/{}", *layer, name) : name);
  if (site.name.text() != name || site.name.is_input() || site.layout() == SiteLayout::Keys)
    throw Error("a site cannot be called '{}'", name);
  return site;
}

}  // namespace

WeightView NodeSources::view_in(const Json& entry) const {
  const auto index = index_in(entry, "weight", weights.size());
  if (!index) throw Error("'weight' is missing");
  return {weights[*index], field<size_t>(entry, "offset"),
          field<std::vector<size_t>>(entry, "shape"), field<std::vector<size_t>>(entry, "strides")};
}

Node read_node(const Json& entry, const NodeSources& sources, const Graph& earlier) {
  constexpr size_t widest_row = size_t{1} << 27;
  const OpReader& reader = require_named(op_readers, field<std::string>(entry, "op"), "op");
  Draft draft{entry, sources, {field<size_t>(entry, "heads"), field<size_t>(entry, "width")}, {}};
  count_of(std::array{std::max<size_t>(draft.shape.heads, 1), draft.shape.width}, widest_row);
  const auto inputs = field<std::vector<size_t>>(entry, "inputs");
  draft.require(inputs.size() == reader.inputs.value_or(inputs.size()));
  for (const size_t input : inputs) {
    if (input >= earlier.size()) throw Error("its input {} does not come before it", input);
    draft.widths.push_back(earlier[input].type.row().cols());
  }
  return {.site = site_of(entry, sources, earlier.size()),
          .op = reader.read(draft),
          .inputs = inputs,
          .type = type_of(entry, draft.shape),
          .role = role_of(entry, reader.name),
          .module = field<std::string>(entry, "module", ""),
          .is_site = has_field(entry, "site"),
          .order_of = index_in(entry, "order_of", earlier.size()),
          .routed_scale = field(entry, "routed_scale", 1.0)};
}

}  // namespace lockstep::reference
