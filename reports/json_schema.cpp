#include <fmt/ranges.h>

#include "reports/finding_fields.hpp"
#include "reports/json.hpp"
#include "reports/verdict_fields.hpp"

namespace lockstep::reports {
namespace {

// The library would give each word a line. Here only an object that is too long is broken up.
std::string laid_out(const Json& json, size_t depth) {
  constexpr size_t longest_unbroken = 80;
  if (!json.is_structured()) return json.dump();
  std::vector<std::string> parts;
  for (const auto& item : json.items()) {
    const std::string key = json.is_object() ? Json(item.key()).dump() + ": " : "";
    parts.push_back(key + laid_out(item.value(), depth + 1));
  }
  const std::string line = fmt::format("{}", fmt::join(parts, ", "));
  if (json.is_array()) return fmt::format("[{}]", line);
  if (line.size() <= longest_unbroken) return fmt::format("{{ {} }}", line);
  const std::string margin = "\n" + std::string(2 * depth, ' ');
  return fmt::format("{{{0}  {1}{0}}}", margin, fmt::join(parts, "," + margin + "  "));
}

}  // namespace

std::string render_verdict_schema() {
  Json schema = Json::parse(R"({
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "title": "Lockstep verdict, schema 1",
    "description": "What --json writes for a judgement. formats.md explains the fields. Later releases may add more.",
    "if": { "properties": { "verdict": { "const": "error" } } },
    "then": { "required": ["error"] }
  })");
  Verdict verdict;
  std::optional<Finding> finding;
  schema.update(encoding::fields_of(verdict).schema());
  schema["$defs"]["finding"] = encoding::nullable(finding, encoding::fields_of).schema();
  return laid_out(schema, 0) + "\n";
}

}  // namespace lockstep::reports
