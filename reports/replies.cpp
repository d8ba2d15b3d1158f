#include "reports/replies.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "reports/wording.hpp"

namespace lockstep::reports {
namespace {

std::string size_of(double figure) {
  if (bounded(figure) > 1e30) return "infinite";
  return figure < 10 ? fmt::format("{:.2g}", figure) : fmt::format("{:.0f}", figure);
}

std::string against_limit(const ReplyTest& test) {
  return fmt::format("{} times the rounding noise (the limit is {:.2g})", size_of(test.error),
                     test.limit);
}

std::string subject_of(const ReplyTest& test) {
  if (test.by == "direction") return "the part of the error that looks like " + test.name;
  if (test.by == "token") return "the worst token, in " + test.name;
  return test.by == "reply" ? "the worst reply, " + test.name : test.name;
}

// Saved replies may have no conditions, and then their positions stand in.
std::string_view usual_grouping(const RepliesJudged& replies) {
  return std::ranges::count(replies.tests, "condition", &ReplyTest::by) > 0 ? "condition"
                                                                            : "position";
}

std::vector<Line> where_it_shows(const RepliesJudged& replies) {
  const bool has_conditions = usual_grouping(replies) == "condition";
  std::vector<std::string> wrong;
  std::vector<std::string> right;
  for (const ReplyTest& test : replies.tests) {
    if (test.by != usual_grouping(replies)) continue;
    if (!test.wrong_from) right.push_back(test.name);
    if (test.wrong_from)
      wrong.push_back(has_conditions
                          ? fmt::format("{}, from position {}", test.name, *test.wrong_from)
                          : test.name);
  }
  if (wrong.empty()) return {{"shows", "only in all the replies together"}};
  std::vector<Line> lines;
  lines.reserve(wrong.size() + 1);
  for (const std::string& one : wrong) lines.push_back({lines.empty() ? "shows with" : "", one});
  if (!right.empty()) lines.push_back({"not with", fmt::format("{}", fmt::join(right, "; "))});
  return lines;
}

}  // namespace

std::string counted_replies(size_t count) {
  return fmt::format("{} {}", count, count == 1 ? "reply" : "replies");
}

std::vector<Line> lines_on_replies(const Verdict& verdict) {
  const RepliesJudged& replies = *verdict.replies;
  const ReplyTest worst = std::ranges::max(replies.tests, {}, &ReplyTest::ratio);
  const bool is_wrong = worst.ratio() > 1;
  if (verdict.outcome != Outcome::Pass &&
      (!is_wrong || verdict.findings.empty() || verdict.findings[0].method != "replies"))
    return {};
  std::vector<Line> lines;
  if (is_wrong) lines = where_it_shows(replies);
  const ReplyTest& shown =
      replies.tests.front().ratio() > 1 || !is_wrong ? replies.tests.front() : worst;
  lines.push_back({"error", fmt::format("{}: {}", subject_of(shown), against_limit(shown)),
                   Tone::Plain, !is_wrong});
  if (const auto& drift = verdict.logit_drift) {
    lines.push_back(as_detail(
        {"gap", fmt::format("{}: the mean KL from the reference is {}, and rounding gives about {}",
                            is_wrong ? "more than rounding" : "rounding", size_of(drift->mean_kl),
                            size_of(replies.kl_of_rounding))}));
  }
  return lines;
}

Block describe_tests(const RepliesJudged& replies) {
  Block block{"", "Errors in units of the rounding noise", {}};
  // The others are in the JSON, and here if they fail.
  const std::string_view always_shown = usual_grouping(replies);
  for (const ReplyTest& test : replies.tests) {
    if (test.by != "run" && test.by != always_shown && test.ratio() <= 1) continue;
    block.lines.push_back(
        {size_of(test.error), fmt::format("{} ({}; the limit is {:.2g})", subject_of(test),
                                          counted(test.rows, "token"), test.limit)});
  }
  return block;
}

Block describe_cuts(const RepliesJudged& replies) {
  Block block{"", fmt::format("Served {} of the model", counted(replies.cuts.size(), "cut")), {}};
  for (const auto& [first, layers, ratio] : replies.cuts) {
    block.lines.push_back(
        {ratio > 1 ? "diverges" : "passes",
         fmt::format("{}, at {} of the limit",
                     layers == 1 ? fmt::format("layer {} alone", first)
                                 : fmt::format("layers {}-{}", first, first + layers - 1),
                     size_of(ratio))});
  }
  return block;
}

}  // namespace lockstep::reports
