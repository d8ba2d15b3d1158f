#include "harness/cli/output.hpp"

#include <unistd.h>

#include <cstdlib>

#include "engine/model/error.hpp"
#include "engine/model/mapped_file.hpp"
#include "harness/support/files.hpp"
#include "reports/json.hpp"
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

template <typename Verdict>
void write_json(const Arguments& arguments, const Verdict& verdict) {
  if (!arguments.json) return;
  if (arguments.json == "-") return fmt::print("{}", reports::render_json(verdict));
  const fs::path target = *arguments.json;
  protect_inputs(arguments, target);
  if (fs::is_regular_file(target) && starts_with(target, "\x89HDF")) {
    throw Error("'{}' is a trace, and will not be overwritten by a verdict", target.string());
  }
  write_file(target, reports::render_json(verdict));
}

template <typename Verdict>
void write_reports(const Arguments& arguments, const Verdict& verdict) {
  write_json(arguments, verdict);
  if (arguments.json != "-") fmt::print("{}", reports::render_text(verdict, wants_colour(stdout)));
}

reports::Verdict error_verdict(const std::string& message) {
  reports::Verdict verdict;
  verdict.error = message;
  return verdict;
}

}  // namespace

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
  for (const auto& input :
       {a.model, a.source_model, a.trace, a.expected, a.prompt_file, a.tokens_file}) {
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
  if (!arguments.json || arguments.json == "-" || fs::is_other(*arguments.json)) return;
  write_json(arguments, error_verdict("the run did not finish"));
}

int publish(const Arguments& arguments, const reports::ModelComparison& comparison) {
  write_reports(arguments, comparison);
  return static_cast<int>(comparison.outcome());
}

int publish(const Arguments& arguments, const reports::Verdict& verdict) {
  write_reports(arguments, verdict);
  if (verdict.outcome == reports::Outcome::Error) complain("error: " + verdict.error);
  return static_cast<int>(verdict.outcome);
}

int publish(const Arguments& arguments, const reports::CacheReport& report) {
  write_reports(arguments, report);
  return 0;
}

int publish(const Arguments& arguments, const reports::FaultList& faults) {
  write_reports(arguments, faults);
  return 0;
}

int publish_error(const Arguments& arguments, const std::string& message) {
  complain("error: " + message);
  try {
    write_json(arguments, error_verdict(message));
  } catch (const std::exception& second) {
    if (second.what() != message) complain(fmt::format("error: {}", second.what()));
  }
  return static_cast<int>(reports::Outcome::Error);
}

}  // namespace lockstep::cli
