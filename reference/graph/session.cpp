#include "reference/graph/session.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace lockstep::reference {

Session::Session(Graph graph, Compute compute)
    : compute_(compute),
      graph_(std::move(graph)),
      last_readers_(last_readers(graph_)),
      is_history_(graph_.size()),
      feeds_logits_(graph_.size()),
      values_(graph_.size()) {
  feeds_logits_.back() = true;
  for (size_t index = graph_.size(); index-- > 0;) {
    const Node& node = graph_[index];
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (reads_other_rows(node.op, i)) is_history_[node.inputs[i]] = true;
      if (feeds_logits_[index]) feeds_logits_[node.inputs[i]] = true;
    }
  }
}

// Some nodes, such as scores and probabilities, are computed only for an observer.
bool Session::is_needed(size_t index, const Observer* observer) const {
  if (feeds_logits_[index] || is_history_[index]) return true;
  if (observer != nullptr && observer->wants(graph_[index].site)) return true;
  for (size_t reader = index + 1; reader <= last_readers_[index]; ++reader) {
    if (std::ranges::count(graph_[reader].inputs, index) > 0 && is_needed(reader, observer))
      return true;
  }
  return false;
}

Matrix Session::compute(size_t index, RowRange rows) const {
  Call call{timeline_, rows, {}, compute_};
  for (const size_t input : graph_[index].inputs) call.inputs.push_back(&values_[input]);
  return evaluate(graph_[index].op, call);
}

std::vector<double> Session::feed(std::span<const Token> tokens, Observer* observer) {
  if (tokens.empty()) throw Error("a step needs at least one token");
  const RowRange rows{timeline_.size(), timeline_.size() + tokens.size()};
  timeline_.append_step(tokens);
  const auto wanted = [&](Site site) { return observer != nullptr && observer->wants(site); };

  for (size_t index = 0; index + 1 < graph_.size(); ++index) {
    const Site site = graph_[index].site;
    if (is_needed(index, observer)) {
      Matrix result = compute(index, rows);
      if (wanted(site)) observer->observe(site, result);
      if (is_history_[index]) {
        values_[index].append(result);
      } else if (last_readers_[index] > index) {
        values_[index] = std::move(result);
      }
    }
    for (const size_t input : graph_[index].inputs) {
      if (last_readers_[input] == index && !is_history_[input]) values_[input] = {};
    }
  }
  return logits(rows, wanted(graph_.back().site) ? observer : nullptr);
}

std::vector<double> Session::logits(RowRange rows, Observer* observer) const {
  constexpr size_t rows_at_once = 128;  // logits are wide
  Matrix part;
  for (size_t first = observer != nullptr ? rows.begin : rows.end - 1; first < rows.end;
       first += rows_at_once) {
    part = compute(graph_.size() - 1, {first, std::min(first + rows_at_once, rows.end)});
    if (observer != nullptr) observer->observe(graph_.back().site, part);
  }
  const auto last = part[rows.end - 1];
  return {last.begin(), last.end()};
}

}  // namespace lockstep::reference
