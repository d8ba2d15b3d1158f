#include "engine/forward.hpp"

#include <algorithm>
#include <cmath>

namespace lockstep::engine {
namespace {

using enum SiteKind;

class Pass {
 public:
  Pass(const Model& model, Backend& backend, Workspace& workspace, size_t rows, Observer* observer)
      : model_(model),
        config_(model.config()),
        backend_(backend),
        space_(workspace),
        observer_(observer),
        rows_(rows),
        slots_(static_cast<size_t>(std::ranges::max(positions())) + 1) {}

  void run(std::span<const Token> tokens) {
    const Rows stream = step(space_.stream);
    const float scale =
        config_.scales_embedding ? std::sqrt(static_cast<float>(config_.hidden)) : 1;
    emit(SiteKind::Embed, engine::Embed{weight(Role::Embedding), tokens, scale, stream});
    for (layer_ = 0; layer_ < static_cast<int>(config_.layers); ++layer_) {
      emit(AttnResidual, Add{stream, attention_block(stream), stream});
      emit(LayerOut, Add{stream, ffn_block(stream), stream});
    }
    layer_ = no_layer;
    logits(norm(FinalNorm, Role::FinalNorm, stream, space_.normed));
    if (observer_ != nullptr) backend_.flush(*observer_);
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
    const size_t window = config_.window_of(layer_);
    for (size_t row = 0; row < rows_; ++row) {
      const size_t end = static_cast<size_t>(positions()[row]) + 1;
      space_.visible[row] = {window > 0 && end > window ? end - window : 0, end};
    }
    for (size_t first = 0, end = 0; first < rows_; first = end) {
      while (end < rows_ && space_.sequences[end] == space_.sequences[first]) ++end;
      attend_in_sequence(first, q.slice(first, end - first), k.slice(first, end - first),
                         v.slice(first, end - first));
    }
    show(AttnScores, attention_weights(space_.scores, 0, rows_));
    show(AttnProbs, attention_weights(space_.probs, 0, rows_));
    show(AttnContext, step(space_.context));
    return step(space_.context);
  }

  // For consecutive rows of one sequence, from row `first` of the step.
  void attend_in_sequence(size_t first, Rows q, Rows k, Rows v) {
    const size_t sequence = space_.sequences[first];
    const auto position = static_cast<size_t>(positions()[first]);
    space_.cache.store(sequence, layer_, KvCache::Keys, position, k);
    space_.cache.store(sequence, layer_, KvCache::Values, position, v);
    backend_.run({AttnContext, layer_},
                 Attention{.queries = q,
                           .keys = space_.cache.pages(sequence, layer_, KvCache::Keys),
                           .values = space_.cache.pages(sequence, layer_, KvCache::Values),
                           .head_dim = config_.head_dim,
                           .kv_head_of = space_.kv_head_of,
                           .visible = std::span(space_.visible).subspan(first, q.count),
                           .scale = config_.score_scale.value_or(
                               1 / std::sqrt(static_cast<float>(config_.head_dim))),
                           .cap = config_.score_cap,
                           .out = space_.context.slice(first, q.count),
                           .scores = attention_weights(space_.scores, first, q.count),
                           .probs = attention_weights(space_.probs, first, q.count)});
  }

  Rows attention_weights(Rows buffer, size_t first, size_t count) const {
    if (!wanted(AttnScores) && !wanted(AttnProbs)) return {};
    return Rows{buffer.data, rows_, config_.heads * slots_}.slice(first, count);
  }

  // A sequence's last row always gets an op of its own, so its bits are the same whether or not an
  // observer wants the other rows.
  void logits(Rows normed) {
    const auto project = [&](size_t first, size_t count) {
      const Rows out = space_.logits.slice(0, count);
      return emit(
          Logits,
          Linear{normed.slice(first, count), weight(Role::Output), out, {}, config_.logit_cap});
    };
    for (size_t row = 0, done = 0; row < rows_; ++row) {
      const size_t sequence = space_.sequences[row];
      if (static_cast<size_t>(positions()[row]) + 1 < space_.cache.length(sequence)) continue;
      for (; done < row && wanted(Logits); done += space_.logits.count) {
        project(done, std::min(space_.logits.count, row - done));
      }
      std::ranges::copy(backend_.read(project(row, 1)), space_.last_logits[sequence].begin());
      done = row + 1;
    }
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
    if (wanted(kind)) backend_.show({kind, layer_}, rows, *observer_);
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
  size_t slots_;  // of the longest sequence in this step
  int layer_ = no_layer;
};

}  // namespace

void forward(const Model& model, Backend& backend, Workspace& workspace,
             std::span<const Token> tokens, Observer* observer) {
  Pass(model, backend, workspace, tokens.size(), observer).run(tokens);
}

}  // namespace lockstep::engine
