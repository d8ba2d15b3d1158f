#include "reports/text.hpp"

#include <algorithm>

#include "reports/outline.hpp"
#include "reports/site_map.hpp"
#include "reports/summary.hpp"
#include "reports/wording.hpp"

namespace lockstep::reports {
namespace {

std::string text_of(const Block& block, const Palette& palette) {
  std::string text = printable(block.title) + "\n";
  if (block.tone == Tone::Good) text.insert(0, palette.good(block.mark));
  if (block.tone == Tone::Doubtful) text.insert(0, palette.doubtful(block.mark));
  if (block.tone == Tone::Bad)
    text = palette.bad(block.mark) + palette.strong(printable(block.title)) + "\n";
  for (const Line& line : block.lines) {
    const std::string plain = labelled(line.label, line.text);
    text += line.tone == Tone::Doubtful ? palette.doubtful(plain) : plain;
  }
  return text;
}

std::string text_of(const std::vector<Check>& checks, const Palette& palette) {
  size_t width = 0;
  for (const Check& check : checks) width = std::max(width, printable(check.name).size());
  std::string text;
  for (const auto& [name, status, fails, note] : checks) {
    const std::string mark = fmt::format("{:<8}", name_of(status));
    text += fmt::format("  {}  {:<{}}  {}\n", fails ? palette.bad(mark) : mark, printable(name),
                        width, printable(note));
  }
  return text;
}

}  // namespace

std::string render_summary(const Verdict& verdict, bool colour) {
  std::vector<std::string> parts;
  for (const Block& block : summary_of(verdict)) parts.push_back(text_of(block, {colour}));
  return fmt::format("{}", fmt::join(parts, "\n"));
}

std::string render_text(const Verdict& verdict, bool colour) {
  const Palette palette{colour};
  std::vector<std::string> parts;
  for (const Block& block : conclusions_of(verdict)) parts.push_back(text_of(block, palette));
  if (const std::vector<Check> checks = checks_of(verdict); !checks.empty())
    parts.push_back(text_of(checks, palette));
  if (verdict.gate) {
    if (const GateCase* first = verdict.gate->first_diverged())
      parts.push_back(fmt::format("{}\n{}", palette.strong(printable(first->name)),
                                  render_text(first->verdict, colour)));
  } else if (!verdict.sites.empty() && !verdict.replies &&
             (verdict.invariants.empty() || verdict.outcome != Outcome::Pass)) {
    parts.push_back(render_site_map(verdict.sites, palette));
  }
  for (const Block& block : background_of(verdict)) parts.push_back(text_of(block, palette));
  return fmt::format("{}", fmt::join(parts, "\n"));
}

}  // namespace lockstep::reports
