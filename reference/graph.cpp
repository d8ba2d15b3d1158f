#include "reference/graph.hpp"

#include <cmath>

#include "reference/rope.hpp"

namespace lockstep::reference {
namespace {

using enum SiteKind;

class Builder {
 public:
  explicit Builder(const Model& model) : model_(model), config_(model.config()) {}

  Graph build() {
    size_t x = add(SiteKind::Embed, reference::Embed{weight(Role::Embedding)}, {}, hidden());
    for (layer_ = 0; layer_ < static_cast<int>(config_.layers); ++layer_) {
      x = add(AttnResidual, Add{}, {x, attention(x)}, hidden());
      x = add(LayerOut, Add{}, {x, feed_forward(x)}, hidden());
    }
    layer_ = no_layer;
    linear(Logits, Role::Output, norm(FinalNorm, Role::FinalNorm, x), {0, config_.vocab});
    return std::move(graph_);
  }

 private:
  size_t attention(size_t input) {
    const RowShape heads{config_.heads, config_.head_dim};
    const RowShape kv_heads{config_.kv_heads, config_.head_dim};
    const Rope rope{rope_frequencies(config_), config_.head_dim, model_.qk_order()};
    const AttentionShape shape{config_.heads, config_.kv_heads, config_.head_dim,
                               1 / std::sqrt(static_cast<double>(config_.head_dim))};

    const size_t x = norm(AttnNorm, Role::AttnNorm, input);
    size_t q = linear(QProj, Role::Q, x, heads);
    size_t k = linear(KProj, Role::K, x, kv_heads);
    const size_t v = linear(VProj, Role::V, x, kv_heads);
    q = add(QRope, rope, {q}, heads);
    k = add(KRope, rope, {k}, kv_heads);
    const size_t scores = add(AttnScores, Scores{shape}, {q, k}, {config_.heads, 0});
    add(AttnProbs, Softmax{shape}, {scores}, {config_.heads, 0});
    // From Q, K and V: a fused kernel may get this wrong beside correct probabilities.
    const size_t context = add(AttnContext, Attention{shape}, {q, k, v}, heads);
    return linear(OProj, Role::O, context, hidden());
  }

  size_t feed_forward(size_t input) {
    const RowShape wide{0, config_.ffn};
    const size_t x = norm(FfnNorm, Role::FfnNorm, input);
    const size_t gate = linear(FfnGate, Role::Gate, x, wide);
    const size_t up = linear(FfnUp, Role::Up, x, wide);
    const size_t act = add(FfnAct, GatedActivation{config_.activation}, {gate, up}, wide);
    return linear(FfnDown, Role::Down, act, hidden());
  }

  size_t norm(SiteKind kind, Role gain, size_t x) {
    return add(kind, RmsNorm{weight(gain), config_.norm_eps}, {x}, graph_[x].shape);
  }

  size_t linear(SiteKind kind, Role matrix, size_t x, RowShape shape) {
    return add(kind, Linear{weight(matrix)}, {x}, shape);
  }

  size_t add(SiteKind kind, Op op, std::vector<size_t> inputs, RowShape shape) {
    graph_.push_back({{kind, layer_}, std::move(op), std::move(inputs), shape});
    return graph_.size() - 1;
  }

  RowShape hidden() const { return {0, config_.hidden}; }
  const Weight& weight(Role role) const { return model_.weight({role, layer_}); }

  const Model& model_;
  const ModelConfig& config_;
  Graph graph_;
  int layer_ = no_layer;
};

}  // namespace

Graph build_graph(const Model& model) { return Builder(model).build(); }

std::vector<size_t> last_readers(const Graph& graph) {
  std::vector<size_t> readers(graph.size());
  for (size_t index = 0; index < graph.size(); ++index) {
    readers[index] = index;
    for (const size_t input : graph[index].inputs) readers[input] = index;
  }
  return readers;
}

}  // namespace lockstep::reference
