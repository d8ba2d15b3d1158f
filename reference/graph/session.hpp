#pragma once

#include "reference/graph/graph.hpp"

namespace lockstep::reference {

class Observer {
 public:
  virtual ~Observer() = default;

  virtual bool wants(Site site) const = 0;
  // A site's rows arrive in order, possibly in several parts.
  virtual void observe(Site site, const Matrix& values) = 0;
};

// Runs the graph on one sequence, a step at a time.
class Session {
 public:
  Session(Graph graph, Compute compute);

  // Appends the tokens, which the model must know, and returns the last one's logits.
  std::vector<double> feed(std::span<const Token> tokens, Observer* observer = nullptr);

 private:
  bool is_needed(size_t index, const Observer* observer) const;
  Matrix compute(size_t index, RowRange rows) const;
  std::vector<double> logits(RowRange rows, Observer* observer) const;

  Compute compute_;
  Graph graph_;
  std::vector<size_t> last_readers_;
  std::vector<bool> is_history_;  // keys and values, which later steps read
  std::vector<bool> feeds_logits_;
  std::vector<Matrix> values_;
  Timeline timeline_;
};

}  // namespace lockstep::reference
