#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

#include "harness/models/any_model.hpp"
#include "reference/tensor/timeline.hpp"

namespace lockstep {

// What to feed a model, and in which forward calls.
struct Job {
  std::vector<Token> tokens;
  size_t generated = 0;       // how many more to choose greedily
  std::vector<size_t> steps;  // they add up to rows()

  // Only the optimised backends take the rest, and an engine that takes batches the first two.
  std::vector<int32_t> sequences = {};  // one for each token; all 0 if empty
  std::vector<Rewind> rewinds = {};
  bool follows_reset =
      false;  // other tokens are fed first, unrecorded, and then the session is reset
  bool poisons_cache = false;

  size_t rows() const { return tokens.size() + generated; }
  int32_t sequence_of(size_t row) const { return sequences.empty() ? 0 : sequences[row]; }
  // To the last step.
  void add_rows(std::span<const Token> more, int32_t sequence);
  bool is_plain() const { return sequences.empty() && rewinds.empty(); }
  // Each step's rows between those of a sequence that grows more slowly and one that starts ahead.
  Job among_others(size_t vocab) const;
  // The same job with all of its tokens given.
  Job forced(std::vector<Token> all_tokens) const {
    Job job = *this;
    job.tokens = std::move(all_tokens);
    job.generated = 0;
    return job;
  }
  // The same, with the tokens before the reset as a step of their own, so that they are recorded.
  Job with_reset_recorded(size_t vocab) const;
  // The most tokens that a sequence holds at any time.
  size_t longest() const;
};

// `steps` is "28,10,1", whose last size repeats. If it is empty, the input gets a prefill, a later
// chunk and single rows, and each generated token a step of its own.
Job plan_job(std::vector<Token> tokens, size_t generated, std::string_view steps);

// Ids between commas or white space, or as Python prints a list, an array or a tensor.
std::vector<Token> parse_tokens(std::string_view text);

// From such text, or from an array file.
std::vector<Token> read_tokens_file(const std::filesystem::path& path);

// A line of such text for each sequence. Empty lines are passed over.
std::vector<std::vector<Token>> read_prompts_file(const std::filesystem::path& path);

std::vector<Token> encode_prompt(const std::string& prompt, const AnyModel& model);

// A text file without its byte-order mark, carriage returns and final line break.
std::string read_text_file(const std::filesystem::path& path, size_t most_bytes = size_t{30} << 20);

// The built-in input.
std::vector<Token> seeded_tokens(size_t vocab, size_t count, uint64_t seed = 1);

}  // namespace lockstep
