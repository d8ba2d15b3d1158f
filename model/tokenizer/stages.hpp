#pragma once

#include "model/tokenizer/spec.hpp"
#include "model/tokenizer/unicode.hpp"

// The normalisers and pre-tokenizers from which the readers assemble a tokenizer.
namespace lockstep::stages {

inline constexpr std::string_view space_mark = "\u2581";
inline constexpr std::string_view gpt2_pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

Normalizer prepend(std::string prefix);
Normalizer replace(Regex pattern, std::string replacement);

// What becomes of the text that a split's pattern matches.
enum class Delimiter { Isolated, Removed, MergedWithPrevious, MergedWithNext };
PreTokenizer split_on(Regex pattern, Delimiter delimiter = Delimiter::Isolated,
                      bool invert = false);

// Makes sure that words start with `prefix`: all of them, or only the prompt's first.
PreTokenizer ensure_prefix(std::string prefix, bool first_only);
PreTokenizer rewrite(Normalizer normalizer);

}  // namespace lockstep::stages
