#pragma once

#include <unordered_map>

#include "harness/servers/apis.hpp"
#include "harness/trace/replies.hpp"
#include "model/tokenizer/tokenizer.hpp"

namespace lockstep::servers {

// Finds a token by its text, for servers that give no ids.
class Spelling {
 public:
  // Null if the model has none.
  explicit Spelling(const Tokenizer* of_model);

  // None for a text that may stand for several tokens, as a part of a character does.
  std::optional<Token> id_of(const std::string& text) const;

  const Tokenizer* tokenizer;
  std::vector<Token> parts_of_characters;  // the tokens that are no UTF-8 by themselves

 private:
  std::unordered_map<std::string, Token> ids_;
};

// What a server has replied, in any of their layouts.
struct Answer {
  struct Row {
    Token id = 0;
    std::optional<OutputToken> logprobs;
  };

  std::vector<Row> rows;     // as far as their ids are known
  bool is_whole = true;      // they all are
  bool has_stopped = false;  // by itself
  bool had_ids = false;
  std::optional<size_t> prompt_tokens;  // as the server counts them
  std::string fingerprint;

  // One, or more if some tokens came without a logprob. Those then belong to the next one's prompt.
  std::vector<Reply> as_replies(const Question& question) const;
};

// The reply is sound but has none, which another way of asking may mend.
struct NoLogprobs : Error {
  using Error::Error;
};

// Throws, naming the cause, if it is empty, cut off, too long or malformed.
Answer read_answer(std::string_view body, const Api& api, const Question& question,
                   const Spelling& spelling);

}  // namespace lockstep::servers
