#pragma once

#include "reports/verdict.hpp"

// Findings in words, the same in every format.
namespace lockstep::reports {

// The findings that one fault accounts for. It points into the verdict.
struct FoldedFault {
  const Finding* first = nullptr;
  std::vector<Place> places;
  bool is_independent = true;  // if not, the later places only follow from the first
};

// Under replay, and of replies, findings fold by cause or, without one, by site. Any other method
// sees only the first fault.
std::vector<FoldedFault> fold(const Verdict& verdict);

// What a format may show by colour.
enum class Tone { Plain, Good, Doubtful, Bad };

struct Line {
  std::string label;
  std::string text;  // any bytes
  Tone tone = Tone::Plain;
  bool is_a_detail = false;  // which a summary leaves out
};

inline Line as_detail(Line line) {
  line.is_a_detail = true;
  return line;
}

std::string name_of(const Place& place);
// Of places in graph order: the indices of those of each site, with the sites in the order of a
// layer. Where layers differ, a site goes before the one that follows it in its own layer.
std::vector<std::vector<size_t>> group_by_site(const std::vector<Place>& places);
// "q_rope in layers 0-3; logits"
std::string by_site(const std::vector<Place>& places);
// "layer 1, q_rope, heads 0-7 (of 8)"
std::string where_is(const Finding& finding);

// The cause or pattern, and where else it shows.
std::vector<Line> outline_of(const FoldedFault& fault);
// With the token, value and evidence too.
std::vector<Line> details_of(const FoldedFault& fault);

}  // namespace lockstep::reports
