#include "harness/causes/generators/orders.hpp"

#include <fmt/format.h>

#include <numeric>

namespace lockstep::generators {
namespace {

constexpr auto all_shuffles = std::to_array<Shuffle>({
    {"in reverse", [](size_t i, size_t n) { return n - 1 - i; }},
    {"moved up by one", [](size_t i, size_t n) { return (i + n - 1) % n; }},
    {"moved down by one", [](size_t i, size_t n) { return (i + 1) % n; }},
    {"with their halves swapped", [](size_t i, size_t n) { return (i + n / 2) % n; }},
    {"swapped in pairs", [](size_t i, size_t n) { return std::min(i ^ 1U, n - 1); }},
    {"with their halves interleaved", [](size_t i, size_t n) { return i / 2 + i % 2 * (n / 2); }},
    {"with the even ones first",
     [](size_t i, size_t n) { return 2 * i < n ? 2 * i : 2 * i % n + 1 - n % 2; }},
});

}  // namespace

std::span<const Shuffle> shuffles() { return all_shuffles; }

void reorder(const Order& order, Matrix& values) {
  std::vector<double> before(values.cols);
  for (size_t row = values.rows.begin; row < values.rows.end; ++row) {
    std::ranges::copy(values[row], before.begin());
    for (size_t i = 0; i < order.size(); ++i) values[row][i] = before[order[i]];
  }
}

size_t head_width(const reference::Node& node, const reference::Graph& graph) {
  const reference::RowShape shape = node.type.row();
  if (shape.heads > 0) return shape.width;
  for (const reference::Node& other : graph) {
    const reference::AttentionShape* attention = reference::attention_shape(other.op);
    if (attention != nullptr && other.site.layer == node.site.layer &&
        shape.width % attention->head_dim == 0)
      return attention->head_dim;
  }
  return shape.width;
}

std::vector<std::pair<std::string, Order>> usual_orders(size_t cols, size_t width) {
  std::vector<std::pair<std::string, Order>> orders;
  Order order(cols);
  std::iota(order.begin(), order.end(), 0);
  std::set<Order> seen{order};
  const auto add = [&](std::string words, const auto& source_of) {
    for (size_t i = 0; i < cols; ++i) order[i] = source_of(i);
    if (seen.insert(order).second) orders.emplace_back(std::move(words), order);
  };
  const size_t heads = cols / width;
  for (const Shuffle& shuffle : all_shuffles) {
    const auto other = shuffle.source_of;
    add(fmt::format("heads {}", shuffle.words),
        [&](size_t i) { return other(i / width, heads) * width + i % width; });
    add(fmt::format("columns {}", shuffle.words), [&](size_t i) { return other(i, cols); });
    add(fmt::format("each head's columns {}", shuffle.words),
        [&](size_t i) { return i - i % width + other(i % width, width); });
  }
  add("heads and columns transposed", [&](size_t i) { return i % heads * width + i / heads; });
  add("columns and heads transposed", [&](size_t i) { return i % width * heads + i / width; });
  return orders;
}

}  // namespace lockstep::generators
