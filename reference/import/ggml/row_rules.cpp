#include "reference/import/ggml/importer.hpp"

namespace lockstep::reference::ggml {
namespace {

using Kind = Value::Kind;
using Tensor = Sketch::Tensor;

// The entry in hand, while its program is written.
struct Formula : Sketch {
  explicit Formula(Importer& importer) : in(importer), entry(importer.entry()) {}

  Tensor source(size_t slot) { return in.load(*this, in.source(slot)); }
  Tensor sum(const Tensor& x) { return along("sum", 1, {x}); }
  Tensor mean(const Tensor& x) { return map("div", sum(x), static_cast<double>(x.view.shape[0])); }
  Tensor square(const Tensor& x) { return map("mul", {x, x}); }
  Tensor clamp(const Tensor& x, double low, double high) {
    return map("minimum", map("maximum", x, low), high);
  }

  Importer& in;
  const Entry& entry;
};

template <Tensor (*Write)(Formula&)>
std::optional<Value> program(Importer& in) {
  Formula formula(in);
  const Tensor result = Write(formula);
  Importer::require(result.view.size() == View::dense(in.entry().shape).size());
  return Value{Kind::Rows, in.add(std::move(formula), result)};
}

// Those whose primitive has their name in lower case.
Tensor by_its_name(Formula& f) {
  std::string primitive = f.entry.op == "SGN" ? "sign" : f.entry.op;
  for (char& letter : primitive) letter = static_cast<char>(std::tolower(letter));
  if (f.in.has_source(1)) return f.map(primitive, {f.source(0), f.source(1)});
  return f.map(primitive, {f.source(0)});
}

Tensor normalised(Formula& f, const Tensor& x) {
  return f.map("div", {x, f.map("sqrt", {f.map("add", f.mean(f.square(x)), f.entry.real(0))})});
}

Tensor rms_norm(Formula& f) { return normalised(f, f.source(0)); }

Tensor layer_norm(Formula& f) {
  const Tensor x = f.source(0);
  return normalised(f, f.map("sub", {x, f.mean(x)}));
}

Tensor l2_norm(Formula& f) {
  const Tensor x = f.source(0);
  return f.map("div", {x, f.map("maximum", f.map("sqrt", {f.sum(f.square(x))}), f.entry.real(0))});
}

Tensor scale(Formula& f) {
  const Tensor scaled = f.map("mul", f.source(0), f.entry.real(0));
  return f.entry.real(1) == 0 ? scaled : f.map("add", scaled, f.entry.real(1));
}

Tensor softmax(Formula& f) {
  if (f.in.has_source(1) || f.in.has_source(2)) throw NotKnown("attention without a cache");
  return f.along("softmax", f.entry.shape[0], {f.map("mul", f.source(0), f.entry.real(0))});
}

Tensor xielu(Formula& f) {
  const Tensor x = f.source(0);
  const Tensor above = f.map("mul", f.square(x), f.entry.real(2));
  const Tensor bent = f.map("sub", {f.map("expm1", {f.map("minimum", x, f.entry.real(4))}), x});
  const Tensor curve =
      f.map("where", {f.map("gt", x, 0), above, f.map("mul", bent, f.entry.real(1))});
  return f.map("add", {curve, f.map("mul", x, f.entry.real(3))});
}

Tensor reglu(Formula& f) {
  const auto [gate, up] = gate_and_up(f.in);
  return f.map("mul", {f.map("relu", {f.in.load(f, gate)}), f.in.load(f, up)});
}

Tensor clamped_swiglu(Formula& f) {
  const auto [gate, up] = gate_and_up(f.in);
  const double limit = f.entry.real(3);
  const Tensor x = f.map("minimum", f.in.load(f, gate), limit);
  const Tensor open = f.map("mul", {x, f.map("sigmoid", {f.map("mul", x, f.entry.real(2))})});
  return f.map("mul", {open, f.map("add", f.clamp(f.in.load(f, up), -limit, limit), 1)});
}

Tensor swiglu_within_limit(Formula& f) {
  const auto [gate, up] = gate_and_up(f.in);
  const double limit = f.entry.real(3);
  return f.map("mul", {f.map("silu", {f.map("minimum", f.in.load(f, gate), limit)}),
                       f.clamp(f.in.load(f, up), -limit, limit)});
}

// The next three are DeepSeek V4's hyper-connections, which keep several residual streams.

// Axis i of the result is axis order[i] of x.
Tensor permuted(const Tensor& x, const Extents& order) {
  View view = x.view;
  for (size_t axis = 0; axis < order.size(); ++axis) {
    view.shape[axis] = x.view.shape[order[axis]];
    view.strides[axis] = x.view.strides[order[axis]];
  }
  return x.as(view);
}
Tensor transposed(const Tensor& x) { return permuted(x, {1, 0, 2, 3}); }

// How much of each stream goes into each new one: a softmax, and then Sinkhorn's normalisation.
Tensor mixing_of_streams(Formula& f) {
  constexpr int32_t most_rounds = 1000;
  const size_t streams = f.entry.shape[0];
  const auto as_square = [&](const Tensor& all) {
    Importer::require(all.view.size() == (2 + streams) * streams && all.view.is_dense());
    return all.as({all.view.offset + 2 * streams, {streams, streams, 1, 1}, {1, streams, 0, 0}});
  };
  const Tensor scales = f.source(1);
  Importer::require(scales.view.shape[0] >= 3 && f.entry.integer(1) <= most_rounds);
  const Tensor scaled =
      f.map("mul", {as_square(f.source(0)), scales.as(scales.view.narrowed(0, 2, 1))});
  const double epsilon = f.entry.real(0);
  Tensor shares =
      f.map("add", f.along("softmax", streams, {f.map("add", {scaled, as_square(f.source(2))})}),
            epsilon);
  const auto normalised = [&](const Tensor& x) {
    return f.map("div", {x, f.map("add", f.sum(x), epsilon)});
  };
  for (int32_t round = 0; round < f.entry.integer(1); ++round)
    shares = transposed(normalised(transposed(round == 0 ? shares : normalised(shares))));
  return f.map("copy", {shares});
}

// A weight for each stream, or a gate for each value.
Tensor sum_of_streams(Formula& f) {
  const bool is_gated = f.entry.integer(1) != 0;
  const Tensor weights = is_gated ? transposed(f.map("sigmoid", {f.source(1)})) : f.source(1);
  const Tensor sum = f.sum(f.map("mul", {transposed(f.source(0)), weights}));
  return is_gated ? f.map("mul", sum, f.entry.real(0)) : sum;
}

Tensor added_to_streams(Formula& f) {
  const Tensor added = f.map("mul", {f.source(0), transposed(f.source(2))});
  if (!f.in.has_source(3)) return f.map("add", {f.source(1), added});
  // By old stream, column and new stream.
  const Tensor terms = f.map("mul", {transposed(f.source(1)), permuted(f.source(3), {1, 2, 0, 3})});
  return f.map("add", {permuted(f.sum(terms), {1, 2, 0, 3}), added});
}

Tensor largest_of_line(Formula& f) {
  if (f.entry.integer(0) != 0 || f.entry.shape[0] != 1 || f.entry.integer(3) != 0 ||
      std::cmp_not_equal(f.entry.integer(1), f.in.source(0).view.shape[0]))
    throw NotKnown("pooling other than for a whole line's maximum");
  return f.along("max", 1, {f.source(0)});
}

Tensor repeat(Formula& f) {
  const Tensor out = f.zeros(f.entry.shape);
  f.copy(f.source(0), out);
  return out;
}

Tensor fill(Formula& f) {
  const Tensor out = f.zeros(f.entry.shape);
  f.copy(f.constant(f.entry.real(0)), out);
  return out;
}

Tensor concat(Formula& f) {
  const auto axis = static_cast<size_t>(f.entry.integer(0));
  Importer::require(axis < f.entry.shape.size());
  const Tensor out = f.zeros(f.entry.shape);
  size_t first = 0;
  for (const size_t slot : {0U, 1U}) {
    if (!f.in.has_source(slot)) continue;  // it has no values
    const Tensor part = f.source(slot);
    f.copy(part, out.as(out.view.narrowed(axis, first, part.view.shape[axis])));
    first += part.view.shape[axis];
  }
  return out;
}

// For `take` and `put`: a table's rows as the first axis, beside ids that have one value for each
// of the result's rows.
View by_row(const View& table) {
  return {table.offset,
          {table.shape[1], table.shape[0], 1, table.shape[2]},
          {table.strides[1], table.strides[0], 0, table.strides[2]}};
}

View one_by_one(const View& rows) {
  return {rows.offset,
          {1, rows.shape[0], rows.shape[1], rows.shape[2]},
          {0, rows.strides[0], rows.strides[1], rows.strides[2]}};
}

View for_each_row(const View& ids) {
  return {ids.offset, {1, 1, ids.shape[0], ids.shape[1]}, {0, 0, ids.strides[0], ids.strides[1]}};
}

Tensor rows_of(Formula& f, const Tensor& table, const Tensor& ids) {
  const Tensor out = f.zeros(f.entry.shape);
  f.along_into("take", out.as(one_by_one(out.view)),
               {table.as(by_row(table.view)), ids.as(for_each_row(ids.view))});
  return out;
}

Tensor get_rows(Formula& f) { return rows_of(f, f.source(0), f.source(1)); }

Tensor add_rows(Formula& f) {
  return f.map("add", {f.source(0), rows_of(f, f.source(1), f.source(2))});
}

Tensor set_rows(Formula& f) {
  const Tensor out = f.map("copy", {f.source(2)});
  const Tensor ids = f.source(1);
  const Tensor rows = f.source(0);
  f.along_into("put", out.as(by_row(out.view)),
               {ids.as(for_each_row(ids.view)), rows.as(one_by_one(rows.view))});
  return out;
}

std::optional<Value> rank(Importer& in) {
  const bool descends = in.entry().op == "TOP_K" || in.entry().integer(0) == 1;
  if (!descends) throw NotKnown("ggml's ARGSORT in rising order");
  const Operand scores = in.source(0);
  if (scores.view.size() == scores.view.shape[0]) return Value{Kind::Ranking, in.node_of(scores)};
  if (in.entry().op == "TOP_K")
    throw NotKnown("ggml's TOP_K of several lines, whose order is open");
  Formula f(in);
  const Tensor order = f.along("top", f.entry.shape[0], {f.source(0)});
  return Value{Kind::Rows, in.add(std::move(f), order, Dtype::Integer)};
}

constexpr Rule named(std::string_view op) { return {op, program<by_its_name>}; }

constexpr auto row_table = std::to_array<Rule>({
    named("ADD"),
    named("SUB"),
    named("MUL"),
    named("DIV"),
    named("SQRT"),
    named("LOG"),
    named("SIN"),
    named("COS"),
    named("ABS"),
    named("FLOOR"),
    named("CEIL"),
    named("SGN"),
    named("NEG"),
    named("TANH"),
    named("RELU"),
    named("SIGMOID"),
    named("SILU"),
    named("EXP"),
    named("EXPM1"),
    named("SOFTPLUS"),
    {"SQR", program<+[](Formula& f) { return f.square(f.source(0)); }>},
    {"STEP", program<+[](Formula& f) { return f.map("gt", f.source(0), 0); }>},
    {"SUM_ROWS", program<+[](Formula& f) { return f.sum(f.source(0)); }>},
    {"MEAN", program<+[](Formula& f) { return f.mean(f.source(0)); }>},
    {"CLAMP",
     program<+[](Formula& f) { return f.clamp(f.source(0), f.entry.real(0), f.entry.real(1)); }>},
    {"SCALE", program<scale>},
    {"RMS_NORM", program<rms_norm>},
    {"NORM", program<layer_norm>},
    {"L2_NORM", program<l2_norm>},
    {"SOFT_MAX", program<softmax>},
    {"XIELU", program<xielu>},
    {"REGLU", program<reglu>},
    {"SWIGLU_OAI", program<clamped_swiglu>},
    {"SWIGLU_CLAMP", program<swiglu_within_limit>},
    {"DSV4_HC_COMB", program<mixing_of_streams>},
    {"DSV4_HC_PRE", program<sum_of_streams>},
    {"DSV4_HC_POST", program<added_to_streams>},
    {"POOL_1D", program<largest_of_line>},
    {"REPEAT", program<repeat>},
    {"FILL", program<fill>},
    {"CONCAT", program<concat>},
    {"GET_ROWS", program<get_rows>},
    {"ADD_ID", program<add_rows>},
    {"SET_ROWS", program<set_rows>},
    {"ARGSORT", rank},
    {"TOP_K", rank},
});

}  // namespace

std::span<const Rule> row_rules() { return row_table; }

}  // namespace lockstep::reference::ggml
