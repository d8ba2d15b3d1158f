#include "harness/matching/match.hpp"

#include "base/error.hpp"
#include "harness/matching/names.hpp"

namespace lockstep {
namespace {

using namespace matching;

// Those as wide as the vocabulary or, failing any, padded a little.
std::vector<size_t> possible_logits(const Trace& trace, size_t vocab) {
  constexpr size_t most_padding = 1024;
  for (const size_t widest : {vocab, vocab + std::min(vocab - 1, most_padding)}) {
    std::vector<size_t> found;
    for (size_t tensor = 0; tensor < trace.loose.size(); ++tensor) {
      const auto [heads, width] = trace.loose[tensor].stored.shape;
      if (heads == 0 && width >= vocab && width <= widest) found.push_back(tensor);
    }
    if (!found.empty()) return found;
  }
  return {};
}

// The logits are the engine's last word, and never merely the tensor that fits best: a wrong op
// after that one would go unseen.
size_t only_one_among(const std::vector<size_t>& tensors, const Trace& trace) {
  const auto last_row = [&](size_t tensor) {
    const size_t end = trace.loose[tensor].stored.rows.runs().back().end;
    return trace.loose[tensor].read({end - 1, end}).values;
  };
  for (const size_t other : std::span(tensors).subspan(1)) {
    if (last_row(other) == last_row(tensors[0])) continue;
    throw Error(
        "both '{}' and '{}' could be the logits; call the right one logits, or list the tensors in "
        "meta.json in the order in which they are computed",
        trace.loose[tensors[0]].name, trace.loose[other].name);
  }
  return tensors[0];
}

}  // namespace

SiteMap match_by_value(const Trace& trace, const reference::Graph& graph, QkOrder stored,
                       QkOrder wanted, const reference::Compute& compute) {
  std::vector<size_t> logits;
  if (!trace.sites.contains(graph.back().site))
    logits = possible_logits(trace, graph.back().type.row().cols());
  if (trace.is_loose_in_order && !logits.empty()) logits = {logits.back()};
  const auto reserved = logits.size() == 1 ? std::optional(logits[0]) : std::nullopt;

  const Probe probe(trace, graph, stored, wanted);
  Pairs pairs = walk(probe, compute, {}, reserved);
  const Pairs named = pairs_by_name(probe, pairs);
  const auto is_news = [&](const auto& pair) {
    return !pairs.contains(pair.first) || pairs[pair.first].part != pair.second.part;
  };
  if (std::ranges::any_of(named, is_news)) pairs = walk(probe, compute, named, reserved);

  SiteMap map;
  for (const auto& [node, pair] : pairs) {
    const LooseTensor& tensor = trace.loose[pair.part.tensor];
    const bool is_whole = pair.part.width == tensor.stored.shape.cols() ||
                          graph[node].type.has(reference::AxisMark::Key);
    map.sources[graph[node].site] = {tensor.name,
                                     is_whole ? std::nullopt : std::optional(pair.part.column)};
    std::erase(logits, pair.part.tensor);
  }
  if (!logits.empty())
    map.sources[graph.back().site] = {trace.loose[only_one_among(logits, trace)].name};
  return map;
}

}  // namespace lockstep
