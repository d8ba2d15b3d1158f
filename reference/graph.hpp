#pragma once

#include <vector>

#include "engine/model/model.hpp"
#include "reference/ops.hpp"

namespace lockstep::reference {

// One row of a site: `width` values, for each of `heads` if it has any.
struct RowShape {
  size_t heads = 0;
  size_t width = 0;

  size_t cols() const { return heads == 0 ? width : heads * width; }
  bool operator==(const RowShape&) const = default;
};

struct Node {
  Site site;
  Op op;
  std::vector<size_t> inputs;  // earlier nodes
  RowShape shape;              // scores and probabilities have no fixed width

  RowShape shape_for(size_t longest_sequence) const {
    return site.layout() == SiteLayout::Keys ? RowShape{shape.heads, longest_sequence} : shape;
  }
};

// The model as its sites in graph order, from `embed` to `logits`. It holds views of the weights.
using Graph = std::vector<Node>;
Graph build_graph(const Model& model);

// For each node, the last node that reads it (itself, if none does).
std::vector<size_t> last_readers(const Graph& graph);

}  // namespace lockstep::reference
