#pragma once

#include "engine/model/model.hpp"
#include "engine/observer.hpp"
#include "engine/workspace.hpp"

namespace lockstep::engine {

// One sequence and its KV cache. The model and the backend must outlive it.
class Session {
 public:
  Session(const Model& model, Backend& backend, const SessionLimits& limits);

  // Appends the tokens, and returns the last one's logits, valid until the next call.
  // Allocates nothing. A call that is refused leaves the session as it was.
  std::span<const float> feed(std::span<const Token> tokens, Observer* observer = nullptr);

  size_t length() const { return length_; }

 private:
  void validate(std::span<const Token> tokens, const Observer* observer) const;

  const Model& model_;
  Backend& backend_;
  SessionLimits limits_;
  Workspace workspace_;
  size_t length_ = 0;
};

}  // namespace lockstep::engine
