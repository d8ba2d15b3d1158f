#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

#include "engine/model/config.hpp"

namespace lockstep {

// What to feed a model, and in which forward calls.
struct Job {
  std::vector<Token> tokens;
  size_t generated = 0;       // how many more to choose greedily
  std::vector<size_t> steps;  // they add up to rows()

  size_t rows() const { return tokens.size() + generated; }
};

// `steps` is "28,10,1", whose last size repeats. If it is empty, the input gets a prefill, a later
// chunk and single rows, and each generated token a step of its own.
Job plan_job(std::vector<Token> tokens, size_t generated, std::string_view steps);

// Ids between commas or white space, with or without the brackets that Python prints.
std::vector<Token> parse_tokens(std::string_view text);

// A text file without its byte-order mark, carriage returns and final line break.
std::string read_text_file(const std::filesystem::path& path);

// The built-in input.
std::vector<Token> seeded_tokens(size_t vocab);

}  // namespace lockstep
