#include "reference/graph/lifting.hpp"

#include <set>

#include "base/error.hpp"
#include "base/random.hpp"

namespace lockstep::reference {
namespace {

using Values = std::map<size_t, Matrix>;  // by node

// Of the rows that a program is tried on. The first two give RoPE's magnitude and frequencies.
constexpr std::array probed_positions = {0, 1, 13, 29};
constexpr RowRange probed_rows{0, probed_positions.size()};

bool are_close(double a, double b) { return std::abs(a - b) <= 1e-7 * (1 + std::abs(a)); }

class Lifter {
 public:
  explicit Lifter(const Graph& graph) : graph_(graph), is_positional_(graph.size()) {
    for (const int32_t position : probed_positions) timeline_.append({0, position, 0, position});
  }

  Lifted lift_all() {
    for (size_t node = 0; node < graph_.size(); ++node) {
      const std::vector<size_t>& inputs = graph_[node].inputs;
      std::vector<size_t> data = inputs;
      std::erase_if(data, [&](size_t input) { return is_positional_[input]; });
      is_positional_[node] = gives_positions(graph_[node].op) || (is_program(node) && data.empty());
      try {
        lift_embedding(node);
        if (data.empty() || !computes(node)) continue;
        if (data.size() == 1 && inputs.size() > 1) lift_rope(node, data[0]);
        if (data != inputs) continue;
        lift_from(node, inputs, {});
        // The norm before a gain, or the activation before a product, may be a node of its own.
        for (size_t& input : data) {
          const size_t inner = input;
          if (!computes(inner) || graph_[inner].inputs.size() != 1) continue;
          input = graph_[inner].inputs[0];
          lift_from(node, data, inner);
          input = inner;
        }
      } catch (const Error&) {
        continue;  // it cannot run on such input, and so is none of these ops
      }
    }
    return std::move(lifted_);
  }

 private:
  bool is_program(size_t node) const { return std::holds_alternative<RowProgram>(graph_[node].op); }
  bool computes(size_t node) const { return is_program(node) && !is_exact(graph_[node].op); }
  size_t cols_of(size_t node) const { return graph_[node].type.row().cols(); }

  template <typename Value>
  Matrix input_of(size_t node, const Value& value_at) const {
    Matrix values(probed_rows, cols_of(node));
    for (size_t i = 0; i < values.values.size(); ++i) values.values[i] = value_at(i % values.cols);
    return values;
  }

  Matrix run(size_t node, Values given) const {
    const auto find = [&](const auto& self, size_t one) -> const Matrix& {
      if (given.contains(one)) return given[one];
      Call call{timeline_, probed_rows, {}};
      for (const size_t input : graph_[one].inputs) call.inputs.push_back(&self(self, input));
      return given[one] = evaluate(graph_[one].op, call);
    };
    return find(find, node);
  }

  Matrix run(const Fused& fused, const Values& given) const {
    std::vector<Matrix> inputs;
    inputs.reserve(fused.inputs.size());
    Call call{timeline_, probed_rows, {}};
    for (const FusedInput& input : fused.inputs) {
      call.inputs.push_back(&inputs.emplace_back(
          input.values(probed_rows, [&](size_t node, RowRange) { return given.at(node); })));
    }
    return pick_columns(evaluate(fused.op, call), fused.columns);
  }

  bool keep_if_equal(size_t node, const Fused& fused) {
    Random random({node});
    Values given;
    for (const FusedInput& input : fused.inputs) {
      if (input.node)
        given[*input.node] = input_of(*input.node, [&](size_t) { return 3 * random.uniform(); });
    }
    return std::ranges::equal(run(node, given).values, run(fused, given).values, are_close) &&
           lifted_.try_emplace(node, fused).second;
  }

  void lift_embedding(size_t node) {
    if (graph_[node].inputs.size() != 1) return;
    const size_t input = graph_[node].inputs[0];
    const auto* lookup = std::get_if<Lookup>(&graph_[node].op);
    if (lookup != nullptr && reads_tokens(graph_[input].op))
      lifted_.try_emplace(node, Fused{Embed{lookup->table}, {}});
    lookup = std::get_if<Lookup>(&graph_[input].op);
    if (lookup == nullptr || !lifted_.contains(input) || !computes(node)) return;
    const double scale = run(node, {{input, input_of(input, [](size_t) { return 1; })}}).values[0];
    if (keep_if_equal(node, {Embed{lookup->table, scale}, {}})) lifted_.erase(input);
  }

  void lift_from(size_t node, const std::vector<size_t>& inputs, std::optional<size_t> inner) {
    if (lifted_.contains(node) || inputs.size() > 2) return;
    const size_t cols = cols_of(node);
    if (inputs.size() == 1 && cols_of(inputs[0]) == cols) return lift_norm(node, inputs[0]);
    FusedInput first{inputs.front()};
    FusedInput second{inputs.back()};
    if (first.node == second.node && cols_of(inputs[0]) == 2 * cols) {
      const size_t width = graph_[node].type.row().width;
      for (size_t i = 0; i < cols; ++i) {
        first.columns.push_back(i / width * width + i);
        second.columns.push_back(first.columns.back() + width);
      }
    } else if (cols_of(inputs.front()) != cols || cols_of(inputs.back()) != cols) {
      return;
    }
    for (const auto& [gate, up] : {std::pair{first, second}, {second, first}}) {
      for (const Activation kind : {Activation::Silu, Activation::Gelu, Activation::GeluTanh}) {
        if (!keep_if_equal(node, {GatedActivation{kind}, {gate, up}})) continue;
        const FusedInput ones{.node = {}, .constant = std::vector<double>(cols, 1)};
        if (inner) keep_if_equal(*inner, {GatedActivation{kind}, {gate, ones, up}});
        return;
      }
    }
  }

  // A large constant comes out as the gain, and a small one shows the epsilon.
  void lift_norm(size_t node, size_t input) {
    constexpr double small = 1e-3;
    const auto answer_to = [&](double value) {
      return run(node, {{input, input_of(input, [&](size_t) { return value; })}}).slice({0, 1});
    };
    const Matrix gains = answer_to(1e9);
    const auto largest = static_cast<size_t>(
        std::ranges::max_element(gains.values, {}, [](double x) { return std::abs(x); }) -
        gains.values.begin());
    const double eps =
        std::pow(small * gains.values[largest] / answer_to(small).values[largest], 2) -
        small * small;
    if (!(eps < 1)) return;  // with a huge one, a norm is the same as a plain gain
    std::vector widths{gains.cols, graph_[node].type.row().width};
    for (const auto& weight : std::get<RowProgram>(graph_[node].op).bound.weights)
      widths.push_back(weight->size());
    for (const size_t width : widths) {
      if (width == 0 || gains.cols % width != 0) continue;
      const auto gain = [own = gains.columns({0, width})](RowRange) { return own; };
      if (keep_if_equal(node, {RmsNorm{computed(1, width, gain), eps}, {{input}}})) return;
    }
  }

  // At position 0 nothing is turned, which shows where each column comes from. At position 1, a
  // pair of ones is turned by just its frequency.
  void lift_rope(size_t node, size_t input) {
    const Matrix ones = run(node, {{input, input_of(input, [](size_t) { return 1; })}});
    const Matrix counted =
        run(node, {{input, input_of(input, [](size_t i) { return static_cast<double>(i); })}});
    FusedInput source{input};
    for (size_t i = 0; i < ones.cols; ++i) {
      source.columns.push_back(place_of(std::round(counted[0][i] / ones[0][i]), cols_of(input)));
      if (source.columns.back() == cols_of(input)) return;
    }
    const auto turned = ones[1];
    size_t width = 1;
    while (width < ones.cols &&
           (ones.cols % width != 0 ||
            !std::ranges::equal(turned.subspan(width), turned.first(ones.cols - width))))
      ++width;
    RowRange moved{0, width};
    while (moved.size() > 0 && turned[moved.begin] == ones[0][moved.begin]) ++moved.begin;
    while (moved.size() > 0 && turned[moved.end - 1] == ones[0][moved.end - 1]) --moved.end;
    if (moved.size() < 2) return;
    for (const QkOrder pairing : {QkOrder::Halves, QkOrder::Interleaved}) {
      Rope rope{std::vector<double>(moved.size() / 2), width, pairing, ones[0][moved.begin],
                moved.begin};
      for (size_t pair = 0; pair < rope.frequencies.size(); ++pair) {
        const auto [a, b] = rope.columns(pair);
        rope.frequencies[pair] = std::atan2(turned[b] - turned[a], turned[b] + turned[a]);
      }
      if (!keep_if_equal(node, {rope, {source}})) continue;
      for (const size_t table : graph_[node].inputs) lift_table(table, rope);
    }
  }

  // The cosines or sines that a RoPE takes, and the nodes that it has them from.
  void lift_table(size_t node, const Rope& rope) {
    if (!is_positional_[node] || !is_program(node) || !tried_tables_.insert(node).second) return;
    for (const size_t input : graph_[node].inputs) lift_table(input, rope);
    if (!computes(node)) return;
    Fused fused{rope, {{.node = {}, .constant = std::vector<double>(rope.head_dim)}}};
    for (size_t pair = 0; pair < rope.frequencies.size(); ++pair)
      fused.inputs[0].constant[rope.columns(pair).first] = 1;
    const Matrix turned = run(fused, {});
    const Matrix table = run(node, {});
    for (const double value : table[probed_rows.end - 1]) {
      const auto all = turned[probed_rows.end - 1];
      const auto nearest =
          std::ranges::min_element(all, {}, [&](double x) { return std::abs(x - value); });
      fused.columns.push_back(static_cast<size_t>(nearest - all.begin()));
    }
    keep_if_equal(node, fused);
  }

  const Graph& graph_;
  Timeline timeline_;
  std::vector<bool> is_positional_;  // it follows from the position alone
  std::set<size_t> tried_tables_;
  Lifted lifted_;
};

}  // namespace

Matrix FusedInput::values(RowRange rows,
                          const std::function<Matrix(size_t, RowRange)>& read) const {
  if (node) return pick_columns(read(*node, rows), columns);
  Matrix all(rows, constant.size());
  for (size_t row = rows.begin; row < rows.end; ++row)
    std::ranges::copy(constant, all[row].begin());
  return all;
}

Lifted lift(const Graph& graph) { return Lifter(graph).lift_all(); }

Matrix pick_columns(Matrix values, std::span<const size_t> columns) {
  if (columns.empty()) return values;
  Matrix picked(values.rows, columns.size());
  for (size_t row = values.rows.begin; row < values.rows.end; ++row) {
    for (size_t i = 0; i < columns.size(); ++i) picked[row][i] = values[row][columns[i]];
  }
  return picked;
}

}  // namespace lockstep::reference
