#include "reference/families/decoder.hpp"

#include <cmath>

#include "reference/ops/rope_frequencies.hpp"

namespace lockstep::reference {
namespace {

using enum SiteKind;

TensorType flat(size_t width) { return {{{AxisMark::None, width}}}; }

TensorType headed(size_t heads, Axis within) { return {{{AxisMark::Head, heads}, within}}; }

class Builder {
 public:
  explicit Builder(const FamilyWeights& weights)
      : config_(weights.files.config), order_(weights.files.qk_order()) {
    for (const TensorSpec& spec : tensor_specs(config_)) weights_[spec.id] = weights.bind(spec);
  }

  Graph build() {
    const double scale = config_.scales_embedding ? std::sqrt(config_.hidden) : 1;
    size_t x = add(SiteKind::Embed, reference::Embed{weight(Role::Embedding), scale}, {}, hidden());
    for (layer_ = 0; layer_ < static_cast<int>(config_.layers); ++layer_) {
      x = add(AttnResidual, Add{}, {x, attention(x)}, hidden());
      x = add(LayerOut, Add{}, {x, feed_forward(x)}, hidden());
    }
    layer_ = no_layer;
    x = norm(FinalNorm, Role::FinalNorm, x);
    add(Logits, Linear{weight(Role::Output), {}, config_.logit_cap}, {x}, flat(config_.vocab));
    return std::move(graph_);
  }

 private:
  size_t attention(size_t input) {
    const TensorType heads = headed(config_.heads, {.size = config_.head_dim});
    const TensorType kv_heads = headed(config_.kv_heads, {.size = config_.head_dim});
    const TensorType by_key = headed(config_.heads, {AxisMark::Key});
    const size_t window = config_.window_of(layer_);
    const RopeConfig& turning =
        window > 0 && config_.window_rope ? *config_.window_rope : config_.rope;
    const Rope rope{rope_frequencies(turning, config_.rotated()),
                    config_.head_dim,
                    order_,
                    turning.magnitude,
                    0,
                    turning};
    const double scale =
        config_.score_scale ? *config_.score_scale : 1 / std::sqrt(config_.head_dim);
    const AttentionShape shape{config_.heads, config_.kv_heads,  config_.head_dim,
                               scale,         config_.score_cap, window};

    const size_t x = norm(AttnNorm, Role::AttnNorm, input);
    size_t q = linear(QProj, Role::Q, x, heads);
    size_t k = linear(KProj, Role::K, x, kv_heads);
    const size_t v = linear(VProj, Role::V, x, kv_heads);
    if (config_.qk_norm) {
      q = norm(QNorm, Role::QNorm, q);
      k = norm(KNorm, Role::KNorm, k);
    }
    q = add(QRope, rope, {q}, heads);
    k = add(KRope, rope, {k}, kv_heads);
    const size_t scores = add(AttnScores, Scores{shape}, {q, k}, by_key);
    add(AttnProbs, Softmax{shape}, {scores}, by_key);
    // From Q, K and V: a fused kernel may get this wrong beside correct probabilities.
    const size_t context = add(AttnContext, Attention{shape}, {q, k, v}, heads);
    const size_t out = linear(OProj, Role::O, context, hidden());
    return config_.post_norms ? norm(AttnPostNorm, Role::AttnPostNorm, out) : out;
  }

  size_t feed_forward(size_t input) {
    const TensorType wide = flat(config_.ffn);
    const size_t x = norm(FfnNorm, Role::FfnNorm, input);
    const size_t gate = linear(FfnGate, Role::Gate, x, wide);
    const size_t up = linear(FfnUp, Role::Up, x, wide);
    const size_t act = add(FfnAct, GatedActivation{config_.activation}, {gate, up}, wide);
    const size_t out = linear(FfnDown, Role::Down, act, hidden());
    return config_.post_norms ? norm(FfnPostNorm, Role::FfnPostNorm, out) : out;
  }

  size_t norm(SiteKind kind, Role gain, size_t x) {
    return add(kind, RmsNorm{weight(gain), config_.norm_eps, config_.storage.gain_offset}, {x},
               graph_[x].type);
  }

  size_t linear(SiteKind kind, Role matrix, size_t x, const TensorType& type) {
    return add(kind, Linear{weight(matrix), weights_[{matrix, layer_, true}]}, {x}, type);
  }

  size_t add(SiteKind kind, Op op, std::vector<size_t> inputs, TensorType type) {
    graph_.push_back({{kind, layer_}, std::move(op), std::move(inputs), std::move(type)});
    return graph_.size() - 1;
  }

  TensorType hidden() const { return flat(config_.hidden); }
  const CodedWeight& weight(Role role) const { return weights_.at({role, layer_}); }

  const ModelConfig& config_;
  QkOrder order_;
  std::map<TensorId, CodedWeight> weights_;  // a bias that the model lacks is empty
  Graph graph_;
  int layer_ = no_layer;
};

}  // namespace

Graph build_graph(const FamilyWeights& weights) {
  Graph graph = Builder(weights).build();
  graph.qk_order = weights.files.qk_order();
  weights.checkpoint.add_schemes(graph);
  return graph;
}

}  // namespace lockstep::reference
