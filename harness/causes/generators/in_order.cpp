// Heads, columns or tiles in another order.

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "harness/causes/generators/generators.hpp"
#include "harness/causes/generators/orders.hpp"
#include "harness/numerics/noise.hpp"

namespace lockstep::generators {
namespace {

void add_orders_of_input(Suspect& suspect, size_t input) {
  const reference::Node& source = suspect.input(input);
  if (source.type.has(reference::AxisMark::Key)) return;
  for (const auto& [words, order] :
       usual_orders(source.type.row().cols(), head_width(source, suspect.graph))) {
    const auto change = [input, moved = order](Trial& trial) {
      trial.change_input(input, std::bind_front(reorder, moved));
    };
    suspect.add("permuted", fmt::format("{} has its {}", name_of(source), words), change)
        .with_key(
            fmt::format("{} {} {}", reference::signature_of(suspect.node.op).name, input, words));
  }
}

// For each wrong block of the result, the block of the right values that it is. None if there is a
// block that is near no other.
std::optional<Order> matched_blocks(const Suspect& suspect, size_t size) {
  const size_t blocks = suspect.actual.cols / size;
  const auto distance = [&](size_t block, size_t source, double enough) {
    double sum = 0;
    for (size_t row = suspect.noise.rows.begin; row < suspect.noise.rows.end && sum < enough;
         ++row) {
      for (size_t i = 0; i < size; ++i) {
        const double gap =
            suspect.actual[row][block * size + i] - suspect.exact[row][source * size + i];
        sum += suspect.noise[row][block * size + i] == not_judged ? 0 : gap * gap;
      }
    }
    return sum;
  };
  Order sources(blocks);
  for (size_t block = 0; block < blocks; ++block) {
    double noise = 0;
    for (size_t row = suspect.noise.rows.begin; row < suspect.noise.rows.end; ++row) {
      for (const double one : suspect.noise[row].subspan(block * size, size))
        noise += one == not_judged ? 0 : one * one;
    }
    const double own = distance(block, block, INFINITY);
    std::pair best{own, block};
    for (size_t source = 0; source < blocks && own > 4 * noise; ++source)
      best = std::min(best, {distance(block, source, best.first), source});
    if (!(best.first <= std::max(4 * noise, own / 100))) return std::nullopt;
    sources[block] = best.second;
  }
  return sources;
}

std::string moves_in_words(const Order& sources, size_t size, size_t width) {
  constexpr size_t most = 6;
  std::vector<std::string> moves;
  for (size_t block = 0; block < sources.size(); ++block) {
    if (sources[block] != block)
      moves.push_back(fmt::format("{} in place of {}", sources[block], block));
  }
  if (moves.size() > most) {
    moves[most] = fmt::format("and {} more", moves.size() - most);
    moves.resize(most + 1);
  }
  const std::string unit = size == 1       ? "columns"
                           : size == width ? "heads"
                                           : fmt::format("tiles of {} columns", size);
  return fmt::format("{}: {}", unit, fmt::join(moves, ", "));
}

// Any order at all, which is read off the values. The largest blocks are tried first.
void add_matched_order(Suspect& suspect) {
  constexpr size_t most_blocks = 4096;
  const size_t cols = suspect.cols();
  for (size_t blocks = 2; blocks <= std::min(cols, most_blocks); ++blocks) {
    const size_t size = cols / blocks;
    const auto sources = cols % blocks == 0 ? matched_blocks(suspect, size) : std::nullopt;
    if (!sources) continue;
    Order order(cols);
    for (size_t i = 0; i < cols; ++i) order[i] = (*sources)[i / size] * size + i % size;
    const size_t width = head_width(suspect.node, suspect.graph);
    std::string what = moves_in_words(*sources, size, width);
    for (const auto& [words, usual] : usual_orders(cols, width))
      what = usual == order ? words : what;
    suspect
        .add("permuted", what,
             [order](Trial& trial) { trial.change_result(std::bind_front(reorder, order)); })
        .with_key("matched");
    return;
  }
}

}  // namespace

void in_order(Suspect& suspect) {
  if (suspect.is_the_failing_site() && !suspect.node.type.has(reference::AxisMark::Key))
    add_matched_order(suspect);
  if (reference::is_exact(suspect.node.op)) return;
  for (size_t input = 0; input < suspect.node.inputs.size(); ++input)
    add_orders_of_input(suspect, input);
}

}  // namespace lockstep::generators
