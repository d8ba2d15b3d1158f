#pragma once

#include "harness/causes/suspect.hpp"

namespace lockstep::generators {

using Order = std::vector<size_t>;  // by column, where its value comes from

struct Shuffle {
  std::string_view words;
  size_t (*source_of)(size_t place, size_t count);
};

std::span<const Shuffle> shuffles();

void reorder(const Order& order, Matrix& values);

// A module's result has no heads of its own, but may be about to be split into attention's.
size_t head_width(const reference::Node& node, const reference::Graph& graph);

// The usual slips, by their words.
std::vector<std::pair<std::string, Order>> usual_orders(size_t cols, size_t width);

}  // namespace lockstep::generators
