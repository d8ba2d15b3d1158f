#pragma once

#include <string_view>

#include "reports/findings.hpp"

// A verdict in words, before any format. All of its text may hold any bytes.
namespace lockstep::reports {

struct Block {
  std::string mark;  // "DIVERGED", "PASS", "NOT JUDGED", "Also", or none
  std::string title;
  std::vector<Line> lines;
  Tone tone = Tone::Plain;  // of the mark

  std::string heading() const { return mark + title; }
};

enum class CheckStatus { Pass, Diverged, Error, Skipped };

CheckStatus status_of(Outcome outcome);
// "pass", "diverged", "error" or "skipped"
std::string_view name_of(CheckStatus status);

// A case of a gate, or an invariant.
struct Check {
  std::string name;
  CheckStatus status = CheckStatus::Pass;
  bool fails = false;
  std::string note;
};

// The most important first: the outcome, what a bisection or a sweep found, then further faults.
std::vector<Block> conclusions_of(const Verdict& verdict);
std::vector<Check> checks_of(const Verdict& verdict);
// Drift, and what was judged.
std::vector<Block> background_of(const Verdict& verdict);

// The end of a pass's headline, if it took anything on trust.
std::string on_trust(const Verdict& verdict);

// The outcome and any cause, on one line.
std::string gist_of(const Verdict& verdict);

}  // namespace lockstep::reports
