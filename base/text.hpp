#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

// The non-empty stretches between any of the separator characters.
std::vector<std::string_view> split(std::string_view text, std::string_view separators);

// Whether `word` is one of `words`, which have spaces between them.
bool is_among(std::string_view word, std::string_view words);

std::string replace_all(std::string_view text, std::string_view from, std::string_view to);

// How many letters must be added, dropped or changed to make one of the other.
size_t edit_distance(std::string_view a, std::string_view b);

// A whole number from 0 to 2^31 - 1. `what` names it in the error.
size_t parse_count(std::string_view text, std::string_view what);

// The first and last of "3-7" or "3".
std::pair<size_t, size_t> parse_range(std::string_view text, std::string_view what);

// A finite number.
double parse_real(std::string_view text, std::string_view what);

}  // namespace lockstep
