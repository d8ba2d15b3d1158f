#pragma once

#include "engine/observer.hpp"
#include "engine/workspace.hpp"
#include "model/model.hpp"

namespace lockstep::engine {

struct Batch {
  std::span<const Token> tokens;
  std::span<const int32_t> sequences = {};  // one for each token; all 0 if empty
  std::span<const int32_t> positions = {};  // only checked: each must follow on in its sequence
};

// Sequences and their KV cache. The model and the backend must outlive it. Every call checks before
// it computes, so one that throws an Error leaves the session as it was.
class Session {
 public:
  Session(const Model& model, Backend& backend, const SessionLimits& limits);

  // Appends each token to its sequence. On the CPU, it allocates only for a mixed cache.
  void feed(const Batch& batch, Observer* observer = nullptr);
  // For sequence 0; returns its logits.
  std::span<const float> feed(std::span<const Token> tokens, Observer* observer = nullptr);

  // Of the sequence's last token, which must have been in the latest batch.
  std::span<const float> logits(int32_t sequence) const;

  size_t length(int32_t sequence) const { return workspace_.cache.length(checked(sequence)); }
  // Keeps the sequence's first `length` tokens.
  void rollback(int32_t sequence, size_t length);
  void reset();

  // What the latest batch made cold.
  const std::vector<Aging>& aged() const { return aged_; }
  std::vector<LayerCacheStats> cache_stats() const { return workspace_.cache.stats(); }

 private:
  size_t checked(int32_t sequence) const;
  void validate(const Batch& batch);
  void validate(const Observer& observer) const;

  const Model& model_;
  Backend& backend_;
  SessionLimits limits_;
  Workspace workspace_;
  std::vector<size_t> planned_lengths_;  // by sequence; scratch for validate
  std::vector<bool> has_logits_;         // by sequence
  std::vector<Aging> aged_;
};

}  // namespace lockstep::engine
