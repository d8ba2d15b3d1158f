#include "reference/session.hpp"

#include <algorithm>

#include "engine/model/error.hpp"

namespace lockstep::reference {

Session::Session(const Model& model, Compute compute)
    : model_(model),
      compute_(compute),
      graph_(build_graph(model)),
      last_readers_(last_readers(graph_)),
      is_history_(graph_.size()),
      values_(graph_.size()) {
  for (const Node& node : graph_) {
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (reads_history(node.op, i)) is_history_[node.inputs[i]] = true;
    }
  }
}

Matrix Session::compute(size_t index, RowRange rows) const {
  Call call{timeline_, rows, {}, compute_};
  for (const size_t input : graph_[index].inputs) call.inputs.push_back(&values_[input]);
  return evaluate(graph_[index].op, call);
}

std::vector<double> Session::feed(std::span<const Token> tokens, Observer* observer) {
  if (tokens.empty()) throw Error("a step needs at least one token");
  model_.require_known(tokens);
  const RowRange rows{timeline_.size(), timeline_.size() + tokens.size()};
  timeline_.append_step(tokens);
  const auto wanted = [&](Site site) { return observer != nullptr && observer->wants(site); };

  for (size_t index = 0; graph_[index].site.kind != SiteKind::Logits; ++index) {
    const Site site = graph_[index].site;
    // Only an observer needs scores and probabilities.
    const bool feeds_probs =
        site.kind == SiteKind::AttnScores && wanted({SiteKind::AttnProbs, site.layer});
    if (site.layout() != SiteLayout::Keys || wanted(site) || feeds_probs) {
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
  return logits(rows, wanted({SiteKind::Logits}) ? observer : nullptr);
}

std::vector<double> Session::logits(RowRange rows, Observer* observer) const {
  constexpr size_t rows_at_once = 128;  // logits are wide
  Matrix part;
  for (size_t first = observer != nullptr ? rows.begin : rows.end - 1; first < rows.end;
       first += rows_at_once) {
    part = compute(graph_.size() - 1, {first, std::min(first + rows_at_once, rows.end)});
    if (observer != nullptr) observer->observe({SiteKind::Logits}, part);
  }
  const auto last = part[rows.end - 1];
  return {last.begin(), last.end()};
}

}  // namespace lockstep::reference
