#pragma once

#include <string>
#include <string_view>
#include <vector>

// Pieces of text that every human-readable output shares.
namespace lockstep::reports {

// Any bytes as text that is safe on a terminal: control characters and broken UTF-8 become escapes.
// The characters in `kept` pass unchanged.
std::string printable(std::string_view bytes, std::string_view kept = "");

// The same, and safe in XML and HTML too.
std::string markup_text(std::string_view bytes, std::string_view kept = "");

// An indented line with a label, and `text` made printable.
std::string labelled(std::string_view label, std::string_view text);

// "0-3, 7", from numbers in rising order.
std::string number_ranges(const std::vector<size_t>& numbers);

// "28, 10, 1 x 4"
std::string step_sizes(const std::vector<size_t>& steps);

// "1 row", "2 rows"
std::string counted(size_t count, std::string_view noun);

}  // namespace lockstep::reports
