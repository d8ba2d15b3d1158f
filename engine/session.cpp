#include "engine/session.hpp"

#include "engine/forward.hpp"
#include "engine/model/error.hpp"

namespace lockstep::engine {

Session::Session(const Model& model, Backend& backend, const SessionLimits& limits)
    : model_(model),
      backend_(backend),
      limits_(limits),
      workspace_(model.config(), limits, backend) {}

void Session::validate(std::span<const Token> tokens, const Observer* observer) const {
  if (tokens.empty()) throw Error("a step needs at least one token");
  if (tokens.size() > limits_.step_rows) {
    throw Error("a step of {} rows is over the session's limit of {}", tokens.size(),
                limits_.step_rows);
  }
  if (length_ + tokens.size() > limits_.context) {
    throw Error("the context of {} tokens is full", limits_.context);
  }
  model_.require_known(tokens);
  if (observer == nullptr || limits_.attention_weights) return;
  for (int layer = 0; layer < static_cast<int>(model_.config().layers); ++layer) {
    if (observer->wants({SiteKind::AttnScores, layer}) ||
        observer->wants({SiteKind::AttnProbs, layer})) {
      throw Error("the session has no room to record attention scores or probabilities");
    }
  }
}

std::span<const float> Session::feed(std::span<const Token> tokens, Observer* observer) {
  validate(tokens, observer);
  const auto logits = forward(model_, backend_, workspace_, tokens, length_, observer);
  length_ += tokens.size();
  return logits;
}

}  // namespace lockstep::engine
