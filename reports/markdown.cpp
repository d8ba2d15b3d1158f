#include "reports/markdown.hpp"

#include <algorithm>
#include <cctype>
#include <span>

#include "reports/outline.hpp"
#include "reports/site_map.hpp"
#include "reports/wording.hpp"

namespace lockstep::reports {
namespace {

constexpr size_t most_cases_in_full = 5;
constexpr size_t most_checks = 200;

std::string escaped(std::string_view bytes) {
  const std::string plain = printable(bytes);
  const auto is_word = [&](size_t at) {
    return at < plain.size() && std::isalnum(static_cast<unsigned char>(plain[at])) != 0;
  };
  std::string text;
  for (size_t i = 0; i < plain.size(); ++i) {
    const char letter = plain[i];
    const bool is_markup =
        std::string_view("\\`*[]<>|&#~$!@").find(letter) != std::string_view::npos ||
        (letter == '_' && !(is_word(i - 1) && is_word(i + 1))) ||
        (letter == ':' && plain[i + 1] != ' ');
    if (is_markup) text += '\\';
    text += letter;
  }
  return text;
}

std::string markdown_of(const Block& block, size_t depth) {
  std::string text = fmt::format("{} {}\n\n", std::string(depth, '#'), escaped(block.heading()));
  for (const Line& line : block.lines)
    text += fmt::format("- {}{}\n", line.label.empty() ? "" : fmt::format("**{}** ", line.label),
                        escaped(line.text));
  return block.lines.empty() ? text : text + "\n";
}

std::string markdown_of(std::vector<Check> checks) {
  if (checks.empty()) return "";
  std::ranges::stable_partition(checks, &Check::fails);
  std::string text = "| result | case | note |\n| --- | --- | --- |\n";
  for (const auto& [name, status, fails, note] :
       std::span(checks).first(std::min(checks.size(), most_checks)))
    text += fmt::format("| {0}{1}{0} | {2} | {3} |\n", fails ? "**" : "", name_of(status),
                        escaped(name), escaped(note));
  if (checks.size() > most_checks)
    text += fmt::format("| | and {} more | |\n", checks.size() - most_checks);
  return text + "\n";
}

std::string markdown_of(const Verdict& verdict, size_t depth) {
  std::string text;
  for (const Block& block : conclusions_of(verdict))
    text += markdown_of(block, text.empty() ? depth : depth + 1);
  text += markdown_of(checks_of(verdict));
  if (verdict.gate) {
    size_t shown = 0;
    for (const GateCase& one : verdict.gate->cases) {
      if (one.verdict.outcome == Outcome::Diverged && shown++ < most_cases_in_full)
        text += markdown_of({"", one.name, {}}, depth + 1) + markdown_of(one.verdict, depth + 2);
    }
  }
  const std::vector<Block> background = background_of(verdict);
  if (background.empty()) return text;
  text += "<details><summary>Sites, drift and coverage</summary>\n\n";
  if (!verdict.sites.empty())
    text += fmt::format("```\n{}```\n\n", render_site_map(verdict.sites, {}));
  for (const Block& block : background) text += markdown_of(block, depth + 1);
  return text + "</details>\n\n";
}

}  // namespace

std::string render_markdown(const Verdict& verdict) { return markdown_of(verdict, 2); }

}  // namespace lockstep::reports
