#pragma once

#include "harness/models/any_model.hpp"
#include "harness/servers/apis.hpp"

namespace lockstep::servers {

// What the user has said about the questions.
struct Wishes {
  std::vector<Token> prompt = {};      // in place of the built-in ones
  std::optional<size_t> tokens = {};   // to generate for that, or in the long decode
  std::optional<size_t> longest = {};  // context
  size_t seed = 0;
};

struct Questions {
  std::vector<std::vector<Question>> rounds;  // those of a round are asked at once
  std::string unreached = {};                 // in words, a part of the model that they cannot show
};

// Null if it has none.
const Tokenizer* tokenizer_of(const AnyModel& model);

// `context` is the server's, or 0 if that is not known.
Questions questions_for(const AnyModel& model, const Wishes& wishes, size_t context);

}  // namespace lockstep::servers
