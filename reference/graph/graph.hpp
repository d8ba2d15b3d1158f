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
  // Whose rows it has, such as an image's patches. The main stream, usually of tokens, has no name.
  std::string stream = {};
  // Its part in a mixture of experts, if it has one.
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

// Ends the name of an engine, or of a graph's maker, that ran the Python files in a model's folder.
inline constexpr std::string_view with_own_code = ", with the folder's own code";

// Where a graph comes from, which decides what a pass against it shows.
struct GraphOrigin {
  std::string maker = {};       // "transformers 5.27.1"; empty for a graph that was written here
  std::string id = {};          // a checksum of its content
  std::string doubt = {};       // what it may not stand for, in words
  bool is_the_engines = false;  // so it shows that the kernels are right, and nothing of the wiring
  std::vector<std::string> ignored_settings = {};
  // Sites that keep the source's matrix, as the converted file that the engine ran has none like
  // it.
  std::vector<Site> unconverted = {};
};

// A model without state, as nodes in the order in which they are computed. The last gives the
// result. It holds views of the weights.
struct Graph : std::vector<Node> {
  using vector::vector;

  QkOrder qk_order = QkOrder::Halves;
  GraphOrigin origin;
};

inline bool reads_tokens(const Graph& graph) {
  return std::ranges::any_of(graph, [](const Node& node) { return reads_tokens(node.op); });
}

// The width of its logits, or the most that there could be if it has none.
inline size_t vocab_of(const Graph& graph) {
  const auto logits = std::ranges::find(graph, Site{sites::logits}, &Node::site);
  return logits != graph.end() ? logits->type.row().cols() : SIZE_MAX;
}

inline size_t layers_of(const Graph& graph) {
  int layers = 0;
  for (const Node& node : graph) layers = std::max(layers, node.site.layer + 1);
  return static_cast<size_t>(layers);
}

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
