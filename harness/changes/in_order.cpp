// Heads, columns or tiles in another order.

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "harness/changes/orders.hpp"
#include "harness/numerics/noise.hpp"

namespace lockstep::changes {
namespace {

void add_orders_of_input(const Suspect& suspect, size_t input, Changes& changes) {
  const reference::Node& source = suspect.input(input);
  if (source.type.has(reference::AxisMark::Key)) return;
  for (const auto& [words, order] :
       usual_orders(source.type.row().cols(), head_width(source, suspect.clue.graph))) {
    const auto suppose = [input, moved = order](Trial& trial, auto&&...) {
      change_input(trial, input, std::bind_front(reorder, moved));
    };
    changes.push_back(
        {&fault_named("permuted"), fmt::format("{} has its {}", name_of(source), words), suppose,
         fmt::format("{} {} {}", reference::signature_of(suspect.node().op).name, input, words)});
  }
}

// For each wrong block of the result, the block of the right values that it is. None if there is a
// block that is near no other.
std::optional<Order> matched_blocks(const Clue& clue, size_t size) {
  const size_t blocks = clue.actual.cols / size;
  const auto distance = [&](size_t block, size_t source, double enough) {
    double sum = 0;
    for (size_t row = clue.noise.rows.begin; row < clue.noise.rows.end && sum < enough; ++row) {
      for (size_t i = 0; i < size; ++i) {
        const double gap =
            clue.actual[row][block * size + i] - (*clue.exact)[row][source * size + i];
        sum += clue.noise[row][block * size + i] == not_judged ? 0 : gap * gap;
      }
    }
    return sum;
  };
  Order sources(blocks);
  for (size_t block = 0; block < blocks; ++block) {
    double noise = 0;
    for (size_t row = clue.noise.rows.begin; row < clue.noise.rows.end; ++row) {
      for (const double one : clue.noise[row].subspan(block * size, size))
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
void add_matched_order(const Suspect& suspect, Changes& changes) {
  constexpr size_t most_blocks = 4096;
  const size_t cols = suspect.cols();
  for (size_t blocks = 2; blocks <= std::min(cols, most_blocks); ++blocks) {
    const size_t size = cols / blocks;
    const auto sources = cols % blocks == 0 ? matched_blocks(suspect.clue, size) : std::nullopt;
    if (!sources) continue;
    Order order(cols);
    for (size_t i = 0; i < cols; ++i) order[i] = (*sources)[i / size] * size + i % size;
    const size_t width = head_width(suspect.node(), suspect.clue.graph);
    std::string what = moves_in_words(*sources, size, width);
    for (const auto& [words, usual] : usual_orders(cols, width))
      what = usual == order ? words : what;
    changes.push_back({&fault_named("permuted"), what,
                       [order](Trial& trial, auto&&...) {
                         change_result(trial, std::bind_front(reorder, order));
                       },
                       "matched"});
    return;
  }
}

}  // namespace

void in_order(const Suspect& suspect, Changes& changes) {
  if (suspect.is_the_failing_site() && !suspect.node().type.has(reference::AxisMark::Key))
    add_matched_order(suspect, changes);
  if (reference::is_exact(suspect.node().op)) return;
  for (size_t input = 0; input < suspect.node().inputs.size(); ++input)
    add_orders_of_input(suspect, input, changes);
}

}  // namespace lockstep::changes
