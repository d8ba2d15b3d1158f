#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "model/config.hpp"

namespace lockstep {

// The ids before a choice, of which the last `generated` are earlier choices.
struct ChoiceContext {
  std::vector<Token> ids;
  size_t generated = 0;
};

struct Allowance {
  std::string why_not = {};  // empty if the settings allow the id
  double chance = 1;         // at least that of a correct sampler's choosing an id so unlikely
  Token likeliest = 0;
};

// What a sampler's settings allow. docs/batches.md lists them.
class Sampler {
 public:
  // From JSON. Empty text means greedy.
  explicit Sampler(std::string_view settings);

  Allowance allows(Token token, std::vector<double> logits, const ChoiceContext& context) const;

  bool is_stated = false;
  std::vector<std::string> opaque;   // unknown keys that are `true`: code that cannot be reproduced
  std::vector<std::string> unknown;  // any other unknown keys
  bool bans_unknown_ids = false;     // it may hold back stop ids, and does not say which they are

 private:
  // On the last id of `ids`, when the others have just come. A ban is a bias of minus infinity.
  struct Bias {
    std::vector<Token> ids;
    double value = 0;
  };
  struct Penalty {
    double value = 0;
    std::optional<size_t> window = {};  // how many of the latest ids count
  };

  void read(std::string_view settings);
  void apply_biases(std::span<double> scores, const ChoiceContext& context) const;
  void apply_penalties(std::span<double> scores, const ChoiceContext& context) const;
  void apply_bans(std::span<double> scores, const ChoiceContext& context, Token token) const;
  Allowance after_cuts(Token token, std::span<const double> scores, double roundoff,
                       bool is_exact) const;

  double temperature_ = 0;
  size_t top_k_ = 0;  // none
  double top_p_ = 1;
  double min_p_ = 0;
  bool temperature_last_ = false;  // the cuts see the scores as they are, as in llama.cpp
  bool rounds_logprobs_ = false;   // it chooses among log-probabilities in the logits' type
  std::vector<Bias> biases_;
  Penalty repetition_{1};
  Penalty presence_;
  Penalty frequency_;
  bool repetition_of_reply_ = false;  // it counts only generated ids, and comes late, as in SGLang
  size_t no_repeat_ = 0;              // the length of the n-grams that may come only once
  std::vector<Token> allowed_;
  std::vector<Token> banned_at_first_;
  std::vector<Token> stop_ids_;
  size_t least_generated_ = 0;  // before a stop id
  size_t least_length_ = 0;
  bool may_ban_stop_ids_ = false;
};

double log_sum_exp(std::span<const double> logits);

}  // namespace lockstep
