#pragma once

#include "base/json_file.hpp"
#include "model/config.hpp"

// Where the servers put things in a reply's JSON.
namespace lockstep::servers {

struct Entry {
  std::optional<Token> id;
  std::string text;
  double logprob = 0;
};

struct Position {
  Entry chosen;
  std::vector<Entry> top = {};
  bool is_keyed_by_text = false;
};

struct Layout {
  std::vector<Position> positions;
  std::optional<std::vector<Token>> ids;  // of all that was generated
  std::optional<std::string> text;
  std::optional<size_t> generated;
  std::optional<size_t> prompt_tokens;
  std::string finish;
  std::string fingerprint;
};

Layout read_layout(const Json& reply);

}  // namespace lockstep::servers
