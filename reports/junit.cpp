#include "reports/junit.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "reports/outline.hpp"
#include "reports/text.hpp"
#include "reports/wording.hpp"

namespace lockstep::reports {
namespace {

std::string_view element_of(const Check& check) {
  if (check.status == CheckStatus::Pass) return "";
  if (!check.fails) return "skipped";
  return check.status == CheckStatus::Diverged ? "failure" : "error";
}

}  // namespace

std::string render_junit(const Verdict& verdict) {
  std::vector<Check> checks = checks_of(verdict);
  const size_t listed = checks.size();
  // A gate in which every case was skipped fails as a whole.
  const bool tells_outcome =
      verdict.outcome == Outcome::Pass || std::ranges::any_of(checks, &Check::fails);
  if (checks.empty() || !tells_outcome)
    checks.push_back({"verdict", status_of(verdict.outcome), verdict.outcome != Outcome::Pass,
                      gist_of(verdict)});

  std::map<std::string_view, size_t> counts;
  std::string cases;
  for (size_t i = 0; i < checks.size(); ++i) {
    const std::string_view element = element_of(checks[i]);
    ++counts[element];
    cases += fmt::format(R"(    <testcase classname="lockstep" name="{}">)",
                         markup_text(checks[i].name));
    const Verdict& own = verdict.gate && i < listed ? verdict.gate->cases[i].verdict : verdict;
    if (!on_trust(own).empty())
      cases += fmt::format("<system-out>PASS{}</system-out>", markup_text(on_trust(own)));
    if (!element.empty()) {
      cases += fmt::format(R"(<{0} message="{1}">{2}</{0}>)", element, markup_text(checks[i].note),
                           markup_text(render_text(own, false), "\n"));
    }
    cases += "</testcase>\n";
  }
  return fmt::format(R"(<?xml version="1.0" encoding="UTF-8"?>
<testsuites>
  <testsuite name="lockstep" tests="{}" failures="{}" errors="{}" skipped="{}">
{}  </testsuite>
</testsuites>
)",
                     checks.size(), counts["failure"], counts["error"], counts["skipped"], cases);
}

}  // namespace lockstep::reports
