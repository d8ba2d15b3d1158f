#pragma once

#include "harness/trace/trace.hpp"
#include "model/precision.hpp"

// What is left of a run that nothing recorded: the ids that went in, and the logprobs of those that
// came out. docs/servers.md describes the file.
namespace lockstep {

struct Logprob {
  Token id = 0;
  double value = 0;

  bool operator==(const Logprob&) const = default;
};

struct OutputToken {
  Logprob chosen;
  std::vector<Logprob> top = {};  // the likeliest tokens in any order, if the engine told them
};

// Servers write this or less for a token that they have ruled out.
inline constexpr double masked_logprob = -9999;
inline constexpr size_t longest_reply = 32768;  // with its prompt

struct Reply {
  std::vector<Token> prompt;
  std::vector<OutputToken> output;
  double temperature = 1;      // that was applied before the logprobs were taken
  std::string condition = {};  // under which it was asked for, such as "a long prompt"
  size_t number = 0;           // its line in the file

  // The last id of the output is never fed.
  size_t rows() const { return prompt.size() + output.size() - 1; }
};

// Gives the replies one at a time, so that a long file is never in memory.
using ReplySource = std::function<void(const std::function<void(Reply)>& take)>;

struct Replies {
  ReplySource for_each;
  size_t count = 0;
  size_t rows = 0;
  size_t output_tokens = 0;
  size_t longest = 0;
  // The 16-bit type of the engine's logits, if the gaps between its logprobs show one.
  std::optional<Precision> type_of_logits = {};

  std::string source_of_numerics = "trace";
  std::vector<std::string> assumed = {};   // in words
  std::string sign_of_other_weights = {};  // in words, if the server has given one
};

// Reads them all once, and throws on the first that is unfit.
std::unique_ptr<Trace> trace_of_replies(std::string name, ReplySource source, size_t vocab);

bool is_file_of_replies(const std::filesystem::path& path);
std::unique_ptr<Trace> open_replies(const std::filesystem::path& file, size_t vocab);
void write_replies(const Trace& trace, const std::filesystem::path& file);

}  // namespace lockstep
