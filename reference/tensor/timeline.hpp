#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "model/config.hpp"
#include "reference/tensor/matrix.hpp"

namespace lockstep {

struct RowInfo {
  Token token = 0;
  int32_t position = 0;
  int32_t step = 0;
  int32_t sequence = 0;
};

// Before `step`, `sequence` is cut back to its first `kept` tokens.
struct Rewind {
  int32_t step = 0;
  int32_t sequence = 0;
  int32_t kept = 0;
};

// Before `step`, `sequence` becomes the first `kept` tokens of `source`: a beam, or a shared
// prefix.
struct Fork {
  int32_t step = 0;
  int32_t sequence = 0;
  int32_t source = 0;
  int32_t kept = 0;
};

// From `step` on, positions [begin, end) of `sequence` are read from the cold part of a mixed
// cache.
struct Quantization {
  int32_t step = 0;
  int32_t sequence = 0;
  int32_t begin = 0;
  int32_t end = 0;
};

// The rows of one stream in the order they were computed, and which earlier rows each one follows.
class Timeline {
 public:
  void append(const RowInfo& row);
  // The next step of sequence 0.
  void append_step(std::span<const Token> tokens);
  // The rows and events of a run that goes on from this one.
  void append_run(const Timeline& later);
  void rewind(const Rewind& rewind);
  // All at once, so that sequences may change places.
  void fork(std::span<const Fork> forks);
  void quantize(const Quantization& event);
  // Adds a copy of a row, with the same history and step. Nothing else may be appended afterwards.
  void repeat(size_t row);
  size_t original(size_t row) const {
    return row < unrepeated() ? row : repeated_[row - unrepeated()];
  }

  size_t size() const { return rows_.size(); }
  const RowInfo& operator[](size_t row) const { return rows_[row]; }
  const std::vector<RowInfo>& rows() const { return rows_; }
  const std::vector<Rewind>& rewinds() const { return rewinds_; }
  const std::vector<Fork>& forks() const { return forks_; }
  const std::vector<Quantization>& quantizations() const { return quantizations_; }
  bool is_cold(size_t row, int32_t step) const { return step >= cold_from_[row]; }
  // Those that the sequence has at the end of the run.
  std::span<const size_t> rows_of(int32_t sequence) const;
  size_t length(int32_t sequence) const { return rows_of(sequence).size(); }
  std::vector<size_t> step_sizes() const;
  // The rows of the forward call that computed a row.
  RowRange step_of(size_t row) const;
  RowRange steps_of(RowRange rows) const {
    return {step_of(rows.begin).begin, step_of(rows.end - 1).end};
  }
  // The rows of a row's step that belong to its sequence.
  std::vector<size_t> step_mates(size_t row) const;

  // How many tokens of its sequence come before a row. In a correct run this is its position.
  size_t depth(size_t row) const { return depths_[row]; }
  std::optional<size_t> previous(size_t row) const {
    return depths_[row] == 0 ? std::nullopt : std::optional(previous_[row]);
  }
  // The first row of a sequence that starts past position 0, if all else follows on.
  std::optional<size_t> start_in_the_middle() const;
  // One more than the highest position, or the longest history if that is more.
  size_t reach() const;
  // Whether no later row follows on from this one.
  bool is_last(size_t row) const { return !followed_[row]; }
  // The rows at depths 0 to depth(row) of its sequence.
  std::vector<size_t> history(size_t row) const;
  // The length of the longest history.
  size_t longest() const { return longest_; }

 private:
  size_t unrepeated() const { return rows_.size() - repeated_.size(); }

  std::vector<RowInfo> rows_;
  std::vector<Rewind> rewinds_;
  std::vector<Fork> forks_;
  std::vector<Quantization> quantizations_;
  std::vector<int32_t> cold_from_;
  std::vector<size_t> depths_;
  std::vector<size_t> previous_;
  std::vector<bool> followed_;
  std::vector<size_t> repeated_;
  std::map<int32_t, std::vector<size_t>> live_rows_;  // by sequence
  size_t longest_ = 0;
};

}  // namespace lockstep
