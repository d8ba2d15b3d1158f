#include "harness/cli/output.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "base/error.hpp"
#include "base/files.hpp"
#include "harness/cli/next_command.hpp"
#include "harness/cli/protect.hpp"
#include "reports/html.hpp"
#include "reports/json.hpp"
#include "reports/junit.hpp"
#include "reports/markdown.hpp"
#include "reports/text.hpp"
#include "reports/wording.hpp"

namespace lockstep::cli {
namespace {

namespace fs = std::filesystem;

bool wants_colour(FILE* stream) {
  const char* refusal = std::getenv("NO_COLOR");
  return isatty(fileno(stream)) != 0 && (refusal == nullptr || *refusal == '\0');
}

void write_report(const Arguments& arguments, const std::string& target,
                  const std::string& content) {
  if (target == "-") return fmt::print("{}", content);
  protect_from_report(arguments, target);
  write_file(target, content);
}

bool prints_report(const Arguments& arguments) {
  return std::ranges::any_of(report_formats(), [&](const ReportFormat& format) {
    return arguments.*format.target == "-";
  });
}

// For a result that has no other format than JSON and text.
template <typename Result>
void write_reports(const Arguments& arguments, const Result& result) {
  if (arguments.json) write_report(arguments, *arguments.json, reports::render_json(result));
  if (!prints_report(arguments))
    fmt::print("{}", reports::render_text(result, wants_colour(stdout)));
}

reports::Verdict error_verdict(const std::string& message) {
  reports::Verdict verdict;
  verdict.error = message;
  return verdict;
}

}  // namespace

std::span<const ReportFormat> report_formats() {
  static const auto formats =
      std::to_array<ReportFormat>({{"--json", &Arguments::json, reports::render_json},
                                   {"--junit", &Arguments::junit, reports::render_junit},
                                   {"--markdown", &Arguments::markdown, reports::render_markdown},
                                   {"--html", &Arguments::html, reports::render_html}});
  return formats;
}

void complain(std::string_view message) {
  // Unlike fmt::print, this does not throw if standard error is closed or full.
  std::fputs(fmt::format("lockstep: {}\n", reports::printable(message)).c_str(), stderr);
}

void warn_past_context(size_t context, size_t positions) {
  if (context == 0 || positions <= context) return;
  complain(fmt::format("warning: {} tokens are past the model's declared context of {}", positions,
                       context));
}

void withdraw_old_verdict(const Arguments& arguments) {
  std::set<fs::path> targets;
  for (const ReportFormat& format : report_formats()) {
    const std::optional<std::string>& target = arguments.*format.target;
    if (!target) continue;
    if (!targets.insert(fs::absolute(*target).lexically_normal()).second)
      throw Error("two reports cannot both go to '{}'", *target);
    if (target != "-" && !fs::is_other(*target))
      write_report(arguments, *target, format.render(error_verdict("the run did not finish")));
  }
}

int publish(const Arguments& arguments, const reports::ModelComparison& comparison) {
  write_reports(arguments, comparison);
  return static_cast<int>(comparison.outcome());
}

int publish(const Arguments& arguments, reports::Verdict verdict) {
  if (verdict.outcome == reports::Outcome::Diverged && verdict.next.empty())
    verdict.next = next_command(arguments, verdict);
  for (const ReportFormat& format : report_formats()) {
    if (const auto& target = arguments.*format.target)
      write_report(arguments, *target, format.render(verdict));
  }
  if (!prints_report(arguments))
    fmt::print("{}", arguments.is_verbose ? reports::render_text(verdict, wants_colour(stdout))
                                          : reports::render_summary(verdict, wants_colour(stdout)));
  if (verdict.outcome == reports::Outcome::Error) complain("error: " + verdict.error);
  return static_cast<int>(verdict.outcome);
}

int publish(const Arguments& arguments, const reports::CacheReport& report) {
  write_reports(arguments, report);
  return 0;
}

int publish(const Arguments& arguments, const reports::Benchmark& benchmark) {
  write_reports(arguments, benchmark);
  return 0;
}

int publish(const Arguments& arguments, const reports::FaultList& faults) {
  write_reports(arguments, faults);
  return 0;
}

int publish_error(const Arguments& arguments, const std::string& message) {
  complain("error: " + message);
  std::set<std::string> written;
  for (const ReportFormat& format : report_formats()) {
    try {
      const std::optional<std::string>& target = arguments.*format.target;
      if (target && written.insert(*target).second)
        write_report(arguments, *target, format.render(error_verdict(message)));
    } catch (const std::exception& second) {
      if (second.what() != message) complain(fmt::format("error: {}", second.what()));
    }
  }
  return static_cast<int>(reports::Outcome::Error);
}

}  // namespace lockstep::cli
