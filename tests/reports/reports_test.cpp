#include <gtest/gtest.h>

#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "reports/breakdown.hpp"
#include "reports/json.hpp"
#include "reports/text.hpp"
#include "reports/wording.hpp"

namespace lockstep::reports {
namespace {

bool holds(const std::string& text, std::string_view part) {
  return text.find(part) != std::string::npos;
}

Verdict diverged_on(const std::string& token_text) {
  Finding finding;
  finding.place = {3, "attn_context"};
  finding.heads = {1, 2, 3, 6};
  finding.head_count = 8;
  finding.token_text = token_text;
  finding.actual = NAN;
  finding.ratio = INFINITY;
  Verdict verdict;
  verdict.outcome = Outcome::Diverged;
  verdict.findings = {finding};
  verdict.sites = {{finding.place, SiteStatus::Diverges, INFINITY}};
  return verdict;
}

TEST(Wording, EscapesOnlyWhatATerminalWouldObey) {
  EXPECT_EQ(printable("é 日本 🙂"), "é 日本 🙂");
  EXPECT_EQ(printable("\x1b[2J\n\xc2\x9b\xe6\x97"), R"(\x1b[2J\n\xc2\x9b\xe6\x97)");
  EXPECT_EQ(printable("a\nb\r", "\n"), "a\nb\\x0d");
}

TEST(Wording, FoldsRuns) {
  EXPECT_EQ(number_ranges({0, 1, 2, 3, 7}), "0-3, 7");
  EXPECT_EQ(step_sizes({28, 10, 1, 1, 1}), "28, 10, 1 x 3");
}

TEST(Text, OpensWithTheVerdictAndHasColourOnlyOnRequest) {
  const std::string text = render_text(diverged_on("\x1b[31m"), false);
  EXPECT_TRUE(text.starts_with("DIVERGED at layer 3, attn_context, heads 1-3, 6 (of 8)\n")) << text;
  EXPECT_FALSE(holds(text, "\x1b"));
  EXPECT_TRUE(holds(render_text(diverged_on(""), true), "\x1b[1;31mDIVERGED"));
}

TEST(Breakdown, KeepsTheWorstGroupsInTheOrderOfTheirIds) {
  Breakdown experts{"expert", {{0, 9, 0, 0.5}, {1, 9, 3, 2}, {2, 9, 3, 50}, {3, 2, 2, 4}}};
  keep_worst(experts, 2);
  ASSERT_EQ(experts.groups.size(), 2);
  EXPECT_EQ(experts.groups[0].id, 2);
  EXPECT_EQ(experts.groups[1].id, 3);
  EXPECT_EQ(experts.left_out, 2);
}

TEST(Json, HoldsBrokenTextAndValuesThatAreNotFinite) {
  const std::string json = render_json(diverged_on("\xe6\x97"));
  EXPECT_TRUE(holds(json, R"("token_text": "\ufffd")")) << json;
  EXPECT_TRUE(holds(json, R"("actual": "nan")"));
  EXPECT_TRUE(holds(json, R"("ratio": 1e+300)"));
}

TEST(Json, TheStoredSchemaIsCurrent) {
  const auto path =
      std::filesystem::path(__FILE__).parent_path() / "../../docs/verdict.schema.json";
  const char* update = std::getenv("LOCKSTEP_UPDATE_SCHEMA");
  if (update != nullptr && std::string_view(update) == "1")
    std::ofstream(path) << render_verdict_schema();
  std::ostringstream stored;
  stored << std::ifstream(path).rdbuf();
  EXPECT_EQ(stored.str(), render_verdict_schema()) << "LOCKSTEP_UPDATE_SCHEMA=1 rewrites " << path;
}

}  // namespace
}  // namespace lockstep::reports
