#include "engine/forward.hpp"

#include <algorithm>
#include <cmath>

namespace lockstep::engine {
namespace {

using enum SiteKind;

class Pass {
 public:
  Pass(const Model& model, Backend& backend, Workspace& workspace, size_t first_position,
       size_t rows, Observer* observer)
      : model_(model),
        config_(model.config()),
        backend_(backend),
        space_(workspace),
        observer_(observer),
        rows_(rows),
        slots_(first_position + rows) {
    for (size_t row = 0; row < rows; ++row) {
      space_.positions[row] = static_cast<int32_t>(first_position + row);
    }
  }

  std::span<const float> run(std::span<const Token> tokens) {
    const Rows stream = step(space_.stream);
    const float scale =
        config_.scales_embedding ? std::sqrt(static_cast<float>(config_.hidden)) : 1;
    emit(SiteKind::Embed, engine::Embed{weight(Role::Embedding), tokens, scale, stream});
    for (layer_ = 0; layer_ < static_cast<int>(config_.layers); ++layer_) {
      emit(AttnResidual, Add{stream, attention_block(stream), stream});
      emit(LayerOut, Add{stream, ffn_block(stream), stream});
    }
    layer_ = no_layer;
    return logits(norm(FinalNorm, Role::FinalNorm, stream, space_.normed));
  }

 private:
  Rows attention_block(Rows stream) {
    const Rows normed = norm(AttnNorm, Role::AttnNorm, stream, space_.normed);
    const Rows q = linear(QProj, Role::Q, normed, space_.q);
    const Rows k = linear(KProj, Role::K, normed, space_.k);
    const Rows v = linear(VProj, Role::V, normed, space_.v);
    if (config_.qk_norm) {
      norm(QNorm, Role::QNorm, q, q);
      norm(KNorm, Role::KNorm, k, k);
    }
    rotate(QRope, q);
    rotate(KRope, k);
    const Rows out = linear(OProj, Role::O, attend(q, k, v), space_.branch);
    return config_.post_norms ? norm(AttnPostNorm, Role::AttnPostNorm, out, out) : out;
  }

  Rows ffn_block(Rows stream) {
    const Rows normed = norm(FfnNorm, Role::FfnNorm, stream, space_.normed);
    const Rows gate = linear(FfnGate, Role::Gate, normed, space_.gate);
    const Rows up = linear(FfnUp, Role::Up, normed, space_.up);
    emit(FfnAct, GatedActivation{gate, up, config_.activation, gate});
    const Rows out = linear(FfnDown, Role::Down, gate, space_.branch);
    return config_.post_norms ? norm(FfnPostNorm, Role::FfnPostNorm, out, out) : out;
  }

  Rows attend(Rows q, Rows k, Rows v) {
    const Site site{AttnContext, layer_};
    const auto& cache = space_.cache[static_cast<size_t>(layer_)];
    backend_.run({AttnScores, layer_}, Store{k, positions(), k.width, cache.keys});
    backend_.run(site, Store{v, positions(), v.width, cache.values});
    const size_t window = config_.window_of(layer_);
    for (size_t row = 0; row < rows_; ++row) {
      const size_t end = static_cast<size_t>(positions()[row]) + 1;
      space_.visible[row] = {window > 0 && end > window ? end - window : 0, end};
    }

    const size_t weight_rows = wanted(AttnScores) || wanted(AttnProbs) ? rows_ : 0;
    const Attention op{
        .queries = q,
        .keys = cache.keys,
        .values = cache.values,
        .head_dim = config_.head_dim,
        .kv_head_of = space_.kv_head_of,
        .visible = std::span(space_.visible).first(rows_),
        .scale = config_.score_scale.value_or(1 / std::sqrt(static_cast<float>(config_.head_dim))),
        .cap = config_.score_cap,
        .out = step(space_.context),
        .scores = {space_.scores.data, weight_rows, config_.heads * slots_},
        .probs = {space_.probs.data, weight_rows, config_.heads * slots_}};
    backend_.run(site, op);
    show(AttnScores, op.scores);
    show(AttnProbs, op.probs);
    show(AttnContext, op.out);
    return op.out;
  }

  // The last row always gets an op of its own, so its bits are the same with and without the rest.
  std::span<const float> logits(Rows normed) {
    const auto project = [&](size_t first, size_t count) {
      const Rows out = space_.logits.slice(0, count);
      return emit(
          Logits,
          Linear{normed.slice(first, count), weight(Role::Output), out, {}, config_.logit_cap});
    };
    const size_t last = rows_ - 1;
    for (size_t first = 0; first < last && wanted(Logits); first += space_.logits.count) {
      project(first, std::min(space_.logits.count, last - first));
    }
    return backend_.read(project(last, 1));
  }

  Rows norm(SiteKind kind, Role gain, Rows in, Rows out) {
    return emit(
        kind, RmsNorm{in, weight(gain), config_.norm_eps, step(out), config_.storage.gain_offset});
  }

  Rows linear(SiteKind kind, Role matrix, Rows in, Rows out) {
    return emit(kind, Linear{in, weight(matrix), step(out), model_.bias(matrix, layer_)});
  }

  void rotate(SiteKind kind, Rows heads) {
    const Rotation& rotation =
        config_.window_of(layer_) > 0 ? space_.window_rotation : space_.rotation;
    emit(kind, Rope{heads, positions(), rotation.frequencies, config_.head_dim, model_.qk_order(),
                    heads, rotation.magnitude});
  }

  template <typename AnOp>
  Rows emit(SiteKind kind, const AnOp& op) {
    backend_.run({kind, layer_}, op);
    show(kind, op.out);
    return op.out;
  }

  void show(SiteKind kind, Rows rows) {
    if (wanted(kind)) observer_->observe({kind, layer_}, backend_.read(rows), rows.count);
  }

  bool wanted(SiteKind kind) const {
    return observer_ != nullptr && observer_->wants({kind, layer_});
  }
  Rows step(Rows buffer) const { return buffer.slice(0, rows_); }
  const Weight& weight(Role role) const { return model_.weight({role, layer_}); }
  std::span<const int32_t> positions() const { return std::span(space_.positions).first(rows_); }

  const Model& model_;
  const ModelConfig& config_;
  Backend& backend_;
  Workspace& space_;
  Observer* observer_;
  size_t rows_;
  size_t slots_;  // in use after this step
  int layer_ = no_layer;
};

}  // namespace

std::span<const float> forward(const Model& model, Backend& backend, Workspace& workspace,
                               std::span<const Token> tokens, size_t first_position,
                               Observer* observer) {
  return Pass(model, backend, workspace, first_position, tokens.size(), observer).run(tokens);
}

}  // namespace lockstep::engine
