#include "reports/shards.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <span>

namespace lockstep::reports {
namespace {

std::string what_is_amiss(const std::vector<GateCase>& files) {
  const auto first = std::ranges::find_if(
      files, [](const GateCase& file) { return file.verdict.shard.has_value(); });
  const Shard& any = first->verdict.shard.value();
  std::set<size_t> seen;
  for (const auto& [name, is_skipped, may_be_skipped, verdict] : files) {
    if (!verdict.shard)
      return fmt::format("{}: {}", name,
                         verdict.outcome == Outcome::Error ? verdict.error : "it is no shard");
    if (verdict.shard->job != any.job || verdict.shard->count != any.count)
      return fmt::format(
          "{} and {} are shards of different traces or options, or of different models",
          first->name, name);
    if (!seen.insert(verdict.shard->index).second)
      return fmt::format("shard {}/{} is given twice", verdict.shard->index, any.count);
  }
  constexpr size_t most_named = 8;
  std::vector<size_t> missing;
  for (size_t index = 1; index <= any.count && missing.size() < most_named; ++index) {
    if (!seen.contains(index)) missing.push_back(index);
  }
  const size_t count = any.count - seen.size();
  if (count == 0) return "";
  return fmt::format("missing {} of {} shards: {}{}", count, any.count, fmt::join(missing, ", "),
                     count > most_named ? " and more" : "");
}

// Shards give the same notes with their own layers and counts in them, and the first is enough.
void add_new_notes(const std::vector<std::string>& notes, std::vector<std::string>& all) {
  constexpr size_t telling_length = 24;
  const std::vector<std::string> before = all;
  for (const std::string& note : notes) {
    const auto starts_alike = [&](const std::string& other) {
      return other.starts_with(note.substr(0, telling_length));
    };
    if (std::ranges::none_of(before, starts_alike)) all.push_back(note);
  }
}

void add_shard(const Verdict& shard, Verdict& all) {
  for (const Finding& finding : shard.findings) {
    const auto is_there = [&](const auto& other) {
      return other.place.path() == finding.place.path();
    };
    const auto site = std::ranges::find_if(shard.sites, is_there);
    // A NaN that a shard inherits comes from an earlier shard's finding.
    const bool is_inherited = site != shard.sites.end() && site->status == SiteStatus::Inherits;
    if ((!is_inherited || all.findings.empty()) && std::ranges::none_of(all.findings, is_there))
      all.findings.push_back(finding);
  }
  all.sites.insert(all.sites.end(), shard.sites.begin(), shard.sites.end());
  all.reaches_logits = all.reaches_logits || shard.reaches_logits;
  all.add_weaknesses_of(shard);
  all.judged_rows = std::max(all.judged_rows, shard.judged_rows);
  if (all.error.empty()) all.error = shard.error;
  if (all.next.empty()) all.next = shard.next;
  // Only a shard with a finding reads the tokenizer.
  if (!shard.findings.empty()) all.tokens = shard.tokens;
  for (const std::string& warning : shard.warnings) {
    if (std::ranges::count(all.warnings, warning) == 0) all.warnings.push_back(warning);
  }
  add_new_notes(shard.notes, all.notes);
}

}  // namespace

Verdict merge_shards(std::vector<GateCase> files) {
  Verdict all;
  all.error = what_is_amiss(files);
  if (!all.error.empty()) return all;
  std::ranges::sort(files, {},
                    [](const GateCase& file) { return file.verdict.shard.value().index; });
  all = files.front().verdict;
  all.shard.reset();
  for (const GateCase& file : std::span(files).subspan(1)) add_shard(file.verdict, all);
  if (all.error.empty() && all.judged_rows.value_or(0) == 0)
    all.error = "nothing was judged in any shard";
  if (!all.findings.empty()) all.error.clear();
  all.outcome = !all.findings.empty() ? Outcome::Diverged
                : all.error.empty()   ? Outcome::Pass
                                      : Outcome::Error;
  return all;
}

}  // namespace lockstep::reports
