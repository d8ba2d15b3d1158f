#include "engine/session.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "engine/forward.hpp"

namespace lockstep::engine {
namespace {

const SessionLimits& validated(const SessionLimits& limits) {
  if (limits.context == 0 || limits.step_rows == 0 || limits.sequences == 0) {
    throw Error("a session needs room for at least one token, row and sequence");
  }
  return limits;
}

int32_t sequence_of(const Batch& batch, size_t row) {
  return batch.sequences.empty() ? 0 : batch.sequences[row];
}

}  // namespace

Session::Session(const Model& model, Backend& backend, const SessionLimits& limits)
    : model_(model),
      backend_(backend),
      limits_(validated(limits)),
      workspace_(model.config(), limits, backend),
      planned_lengths_(limits.sequences),
      has_logits_(limits.sequences) {}

size_t Session::checked(int32_t sequence) const {
  if (sequence < 0 || static_cast<size_t>(sequence) >= limits_.sequences) {
    throw Error("there is no sequence {}; the session has 0 to {}", sequence,
                limits_.sequences - 1);
  }
  return static_cast<size_t>(sequence);
}

void Session::validate(const Batch& batch) {
  if (batch.tokens.empty()) throw Error("the batch is empty");
  for (const size_t given : {batch.sequences.size(), batch.positions.size()}) {
    if (given != 0 && given != batch.tokens.size()) {
      throw Error("the batch has {} tokens but {} sequence ids or positions", batch.tokens.size(),
                  given);
    }
  }
  model_.require_known(batch.tokens);
  for (size_t sequence = 0; sequence < limits_.sequences; ++sequence)
    planned_lengths_[sequence] = workspace_.cache.length(sequence);
  for (size_t row = 0; row < batch.tokens.size(); ++row) {
    const size_t sequence = checked(sequence_of(batch, row));
    const size_t due = planned_lengths_[sequence]++;
    if (!batch.positions.empty() && batch.positions[row] != static_cast<int32_t>(due)) {
      throw Error("row {} has position {}, but sequence {} continues at {}", row,
                  batch.positions[row], sequence, due);
    }
    if (due >= limits_.context)
      throw Error("the context of sequence {} is full at {} tokens", sequence, limits_.context);
  }
}

void Session::validate(const Observer& observer) const {
  for (int layer = 0;
       !limits_.attention_weights && layer < static_cast<int>(model_.config().layers); ++layer) {
    if (observer.wants({SiteKind::AttnScores, layer}) ||
        observer.wants({SiteKind::AttnProbs, layer})) {
      throw Error("the session has no room to record attention scores or probabilities");
    }
  }
}

void Session::feed(const Batch& batch, Observer* observer) {
  validate(batch);
  if (observer != nullptr) validate(*observer);
  aged_.clear();
  std::fill(has_logits_.begin(), has_logits_.end(), false);
  for (size_t first = 0; first < batch.tokens.size(); first += limits_.step_rows) {
    const size_t rows = std::min(limits_.step_rows, batch.tokens.size() - first);
    for (size_t row = 0; row < rows; ++row) {
      const auto sequence = static_cast<size_t>(sequence_of(batch, first + row));
      workspace_.sequences[row] = sequence;
      workspace_.positions[row] = static_cast<int32_t>(workspace_.cache.append(sequence));
      has_logits_[sequence] = true;
    }
    forward(model_, backend_, workspace_, batch.tokens.subspan(first, rows), observer);
    workspace_.cache.age(aged_);
  }
}

std::span<const float> Session::feed(std::span<const Token> tokens, Observer* observer) {
  feed(Batch{tokens}, observer);
  return logits(0);
}

std::span<const float> Session::logits(int32_t sequence) const {
  if (!has_logits_[checked(sequence)]) {
    throw Error("sequence {} has no logits: its last token was not in the latest batch", sequence);
  }
  return workspace_.last_logits[checked(sequence)];
}

void Session::rollback(int32_t sequence, size_t length) {
  const size_t held = this->length(sequence);
  if (length > held)
    throw Error("sequence {} has {} tokens, so it cannot go back to {}", sequence, held, length);
  if (length < held) has_logits_[checked(sequence)] = false;
  workspace_.cache.truncate(checked(sequence), length);
}

void Session::reset() {
  for (size_t sequence = 0; sequence < limits_.sequences; ++sequence)
    rollback(static_cast<int32_t>(sequence), 0);
}

}  // namespace lockstep::engine
