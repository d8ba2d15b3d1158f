#pragma once

#include "model/site.hpp"
#include "reference/codecs/scheme.hpp"
#include "reference/ops/op.hpp"
#include "reference/tensor/tensor_type.hpp"

namespace lockstep::reference {

struct Node {
  Site site;
  Op op;                       // with its weights and settings
  std::vector<size_t> inputs;  // earlier nodes, in the order of the op's signature
  TensorType type;
  // The built-in site whose part it plays, which says what faults it may have.
  std::optional<SiteKind> role = {};
  std::string module = {};  // transformers' path, if a module gives it
  bool is_site = true;      // if not, it is a value inside a module, which no trace holds
  // The choice of experts in whose order its values are listed. That order is the engine's own.
  std::optional<size_t> order_of = {};
  double routed_scale = 1;  // of a node in a mixture of experts: the model's factor on their sum
  // A quantised checkpoint lets an engine round a product's input by any one of the first, and
  // attention's Q, K and V by the three of the second.
  std::vector<Scheme> input_schemes = {};
  std::vector<Scheme> cache_schemes = {};
  std::optional<Scheme> weight_scheme = {};  // by which it may round the weights once more
};

// A model without state, as nodes in the order in which they are computed. The last gives the
// logits. It holds views of the weights.
using Graph = std::vector<Node>;

inline bool depends_on_steps(const Graph& graph) {
  return std::ranges::any_of(graph, [](const Node& node) { return depends_on_steps(node.op); });
}

// For each node, the last node that reads it (itself, if none does).
inline std::vector<size_t> last_readers(const Graph& graph) {
  std::vector<size_t> readers(graph.size());
  for (size_t index = 0; index < graph.size(); ++index) {
    readers[index] = index;
    for (const size_t input : graph[index].inputs) readers[input] = index;
  }
  return readers;
}

}  // namespace lockstep::reference
