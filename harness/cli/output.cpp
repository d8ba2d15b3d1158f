#include "harness/cli/output.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "engine/model/error.hpp"
#include "engine/model/mapped_file.hpp"
#include "harness/support/files.hpp"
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

bool is_part_of_model_folder(const fs::path& target) {
  const std::string name = target.filename().string();
  const bool model_file = name == "config.json" || name == "tokenizer.json" ||
                          name.find(".safetensors") != std::string::npos;
  return model_file && fs::exists(target.parent_path() / "config.json");
}

bool starts_with(const fs::path& file, std::string_view signature) {
  return MappedFile(file).text().starts_with(signature);
}

void write_report(const Arguments& arguments, const std::string& target,
                  const std::string& content) {
  if (target == "-") return fmt::print("{}", content);
  protect_inputs(arguments, target);
  if (fs::is_regular_file(target) && starts_with(target, "\x89HDF"))
    throw Error("'{}' is a trace, and will not be overwritten by a verdict", target);
  // As in `gate --json gate.toml`.
  if (fs::is_regular_file(target) && target.ends_with(".toml"))
    throw Error("'{}' is a manifest, and will not be overwritten by a verdict", target);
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
  static const auto formats = std::to_array<ReportFormat>(
      {{"--json", "the verdict as JSON", &Arguments::json, reports::render_json},
       {"--junit", "JUnit XML", &Arguments::junit, reports::render_junit},
       {"--markdown", "Markdown, for a job summary", &Arguments::markdown,
        reports::render_markdown},
       {"--html", "one self-contained page", &Arguments::html, reports::render_html}});
  return formats;
}

void complain(std::string_view message) {
  fmt::print(stderr, "lockstep: {}\n", reports::printable(message));
}

void warn_past_context(const ModelConfig& config, size_t positions) {
  if (config.context == 0 || positions <= config.context) return;
  complain(fmt::format("warning: {} tokens are past the model's declared context of {}", positions,
                       config.context));
}

void protect_inputs(const Arguments& a, const fs::path& target) {
  if (!fs::is_regular_file(target)) return;
  std::vector inputs = {a.model,       a.source_model, a.trace,   a.expected,
                        a.prompt_file, a.tokens_file,  a.manifest};
  inputs.insert(inputs.end(), a.verdicts.begin(), a.verdicts.end());
  for (const auto& input : inputs) {
    std::error_code absent;
    if (input && fs::equivalent(*input, target, absent)) {
      throw Error("'{}' is an input, and will not be overwritten", target.string());
    }
  }
  // `verify --json model.gguf` is an easy slip.
  if (is_part_of_model_folder(target) || starts_with(target, "GGUF")) {
    throw Error("'{}' belongs to a model, and will not be overwritten", target.string());
  }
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

int publish(const Arguments& arguments, const reports::Verdict& verdict) {
  for (const ReportFormat& format : report_formats()) {
    if (const auto& target = arguments.*format.target)
      write_report(arguments, *target, format.render(verdict));
  }
  if (!prints_report(arguments))
    fmt::print("{}", reports::render_text(verdict, wants_colour(stdout)));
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
