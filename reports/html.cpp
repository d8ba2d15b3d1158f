#include "reports/html.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "reports/breakdown.hpp"
#include "reports/json.hpp"
#include "reports/levels.hpp"
#include "reports/summary.hpp"
#include "reports/wording.hpp"

namespace lockstep::reports {
namespace {

constexpr size_t most_cells = 2'000'000;  // of heads x tokens maps, in the whole page
constexpr size_t sites_in_full = 12;      // the first that diverge
constexpr size_t groups_of_other_sites = 16;
constexpr size_t most_cases_on_page = 8;

// Keeps the worse of each two neighbouring stretches of rows.
void halve(SiteDetail& detail) {
  const size_t bins = (detail.bins + 1) / 2;
  std::string levels;
  for (size_t start = 0; start < detail.levels.size(); start += detail.bins) {
    for (size_t bin = 0; bin < detail.bins; bin += 2) {
      levels += level_digits[std::ranges::max(std::array{
          level_digits.find(detail.levels[start + bin]),
          level_digits.find(detail.levels[start + std::min(bin + 1, detail.bins - 1)])})];
    }
  }
  detail.bins = bins;
  detail.levels = std::move(levels);
}

// Of these findings the script needs only the place, the rank, and what it draws.
std::vector<Finding> findings_to_draw(const Verdict& verdict) {
  std::vector<Finding> findings;
  for (const Finding& finding : verdict.findings) {
    const bool has_keys = finding.cause && !finding.cause->keys.empty();
    if ((!has_keys && finding.levels.empty()) || findings.size() == sites_in_full) continue;
    Finding& bare = findings.emplace_back();
    bare.place = finding.place;
    bare.rank = finding.rank;
    if (has_keys) bare.cause.emplace().keys = finding.cause->keys;
    bare.index = finding.index;
    bare.axes = finding.axes;
    bare.levels = finding.levels;
  }
  return findings;
}

// What the script draws from, within a budget.
std::string data_of(const Verdict& verdict, size_t cells) {
  Verdict data;
  data.sites = verdict.sites;
  data.findings = findings_to_draw(verdict);
  data.rows = verdict.rows;
  data.is_of_tokens = verdict.is_of_tokens;
  data.tokens = verdict.tokens;
  data.layer_drift = verdict.layer_drift;
  for (TokenLabel& label : data.tokens) {
    if (label.text) label.text = printable(*label.text);
  }
  std::vector<SiteDetail*> coarser;
  size_t in_full = 0;
  size_t total = 0;
  for (SiteResult& site : data.sites) {
    if (!site.detail || (site.status == SiteStatus::Diverges && in_full++ < sites_in_full))
      continue;
    coarser.push_back(&*site.detail);
    site.detail->pictures.resize(std::min<size_t>(site.detail->pictures.size(), 1));
    for (Breakdown& breakdown : site.detail->breakdowns)
      keep_worst(breakdown, groups_of_other_sites);
    // They are the same at every site.
    if (in_full > sites_in_full) site.detail->sequences.clear();
    total += site.detail->levels.size();
  }
  for (; total > cells; total /= 2)
    std::ranges::for_each(coarser, [](SiteDetail* detail) { halve(*detail); });
  // Only a string can hold "<", and there it would let a token end the script.
  std::string json;
  for (const char letter : render_compact_json(data))
    json += letter == '<' ? "\\u003c" : std::string(1, letter);
  return json;
}

std::string html_of(const Block& block, size_t depth) {
  const char* kind = block.tone == Tone::Good       ? "pass"
                     : block.tone == Tone::Doubtful ? "error"
                                                    : "diverged";
  std::string html = fmt::format(
      "<h{0}>{1}{2}</h{0}>\n<dl>\n", depth,
      block.mark.empty() ? "" : fmt::format(R"(<span class="mark {}">{}</span>)", kind, block.mark),
      markup_text(block.title));
  for (const Line& line : block.lines)
    html += fmt::format("<dt>{0}</dt><dd data-label=\"{0}\">{1}</dd>\n", line.label,
                        markup_text(line.text));
  return html + "</dl>\n";
}

std::string html_of(const std::vector<Check>& checks, const std::vector<size_t>& linked) {
  if (checks.empty()) return "";
  std::string html =
      "<table "
      "class=\"list\"><thead><tr><th>result</th><th>case</th><th>note</th></tr></thead><tbody>\n";
  for (size_t i = 0; i < checks.size(); ++i) {
    const std::string name = markup_text(checks[i].name);
    html += fmt::format(
        "<tr><td><span class=\"mark {0}\">{0}</span></td><td>{1}</td><td>{2}</td></tr>\n",
        name_of(checks[i].status),
        std::ranges::count(linked, i) > 0 ? fmt::format(R"(<a href="#case-{}">{}</a>)", i, name)
                                          : name,
        markup_text(checks[i].note));
  }
  return html + "</tbody></table>\n";
}

std::string html_of(const Verdict& verdict, size_t depth, size_t cells) {
  std::string html;
  // A gate's page has all its cases, and a section for each that diverges.
  for (Block& block : verdict.gate ? conclusions_of(verdict) : summary_of(verdict)) {
    // The page has all that --verbose would add.
    if (verdict.next.ends_with(" --verbose"))
      std::erase_if(block.lines, [](const Line& line) { return line.label == "next"; });
    html += html_of(block, html.empty() ? depth : depth + 1);
  }
  std::vector<size_t> shown;
  for (size_t i = 0;
       verdict.gate && i < verdict.gate->cases.size() && shown.size() < most_cases_on_page; ++i) {
    if (verdict.gate->cases[i].verdict.outcome == Outcome::Diverged) shown.push_back(i);
  }
  html += html_of(checks_of(verdict), shown);
  for (const size_t i : shown) {
    const GateCase& one = verdict.gate->cases[i];
    html +=
        fmt::format("<section id=\"case-{}\"><p class=\"case\">{}</p>\n{}</section>\n", i,
                    markup_text(one.name), html_of(one.verdict, depth + 1, cells / shown.size()));
  }
  if (!verdict.gate && !verdict.replies && !verdict.sites.empty()) {
    html += fmt::format(
        "<div class=\"explorer\" data-depth=\"{}\"><noscript>The maps need JavaScript.</noscript>"
        "<script type=\"application/json\">{}</script></div>\n",
        depth + 1, data_of(verdict, cells));
  }
  if (!verdict.gate && verdict.outcome != Outcome::Error) {
    html += "<details><summary>The verdict in full</summary>\n";
    for (const Block& block : conclusions_of(verdict)) html += html_of(block, depth + 1);
    html += "</details>\n";
  }
  for (const Block& block : background_of(verdict)) html += html_of(block, depth + 1);
  return html;
}

}  // namespace

std::string render_html(const Verdict& verdict) {
  return fmt::format(R"(<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<title>Lockstep: {}</title>
<style>{}</style>
</head>
<body>
<main>
{}</main>
<script>{}</script>
</body>
</html>
)",
                     markup_text(conclusions_of(verdict).front().heading()), page_style,
                     html_of(verdict, 1, most_cells), page_script);
}

}  // namespace lockstep::reports
