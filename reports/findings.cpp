#include "reports/findings.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <list>
#include <map>

#include "reports/wording.hpp"

namespace lockstep::reports {
namespace {

constexpr size_t most_listed = 6;

std::string fold_key(const Finding& finding) {
  if (finding.cause) return finding.cause->name;
  const bool in_attention =
      finding.place.site == "attn_scores" || finding.place.site == "attn_probs";
  return in_attention ? "attn_context" : finding.place.site;
}

// To three digits: "7.25", "1250", "9.51 million".
std::string rounded(double figure) {
  if (figure >= 1e6 && figure < 999e6) return fmt::format("{:.3g} million", figure / 1e6);
  if (figure < 999 || figure >= 1e6) return fmt::format("{:.3g}", figure);
  return fmt::format("{:.0f}", std::stod(fmt::format("{:.2e}", figure)));
}

std::string size_of_error(const Finding& finding) {
  if (!std::isfinite(finding.expected))
    return "the expected value is not finite: look further upstream";
  if (!std::isfinite(finding.actual)) return "not a finite number";
  if (finding.is_pooled)
    return fmt::format("no one value is past its limit, but together they are {:.3g} times theirs",
                       finding.ratio);
  const double error = std::abs(finding.actual - finding.expected);
  if (finding.ratio >= infinite_ratio) return fmt::format("{:.3g}, where none is allowed", error);
  if (!finding.noise) return fmt::format("{:.3g} times the limit", finding.ratio);
  return fmt::format("{} times the rounding noise (the limit is {:.3g})",
                     rounded(error / *finding.noise), finding.limit / *finding.noise);
}

std::string list_of(const std::vector<Stretch>& stretches, std::string_view noun) {
  size_t count = 0;
  std::vector<std::string> parts;
  for (const auto& [first, last] : stretches) {
    count += last - first + 1;
    parts.push_back(first == last ? std::to_string(first) : fmt::format("{}-{}", first, last));
  }
  if (parts.size() > most_listed)
    return fmt::format("{} from {} to {}", counted(count, noun), stretches.front().first,
                       stretches.back().last);
  return fmt::format("{}{} {}", noun, count == 1 ? "" : "s", fmt::join(parts, ", "));
}

std::string describe(const AxisPattern& axis) {
  const auto [first, last] = axis.range;
  if (axis.count == axis.size) return fmt::format("all {}", axis.size);
  if (axis.period > 0)
    return fmt::format("{} in every {}, from {} to {} (of {})", axis.run, axis.period, first, last,
                       axis.size);
  if (axis.count == last + 1 - first && (first == 0 || last + 1 == axis.size) && axis.count > 1)
    return fmt::format("the {} {} of {} ({}-{})", first == 0 ? "first" : "last", axis.count,
                       axis.size, first, last);
  if (axis.stretches.empty() || axis.stretches.size() > most_listed)
    return fmt::format("{} of {}, from {} to {}", axis.count, axis.size, first, last);
  return fmt::format("only {} (of {})", list_of(axis.stretches, "place"), axis.size);
}

std::string name_of_axis(const Finding& finding, size_t axis) {
  return axis < finding.axes.size() ? finding.axes[axis] : fmt::format("axis {}", axis);
}

// "[0, 17, 5]", or "image 0, patch 17, column 5".
std::string describe_index(const Finding& finding, const std::vector<size_t>& index) {
  const std::string step = finding.step > 0 ? fmt::format(" in step {}", finding.step) : "";
  if (finding.axes.empty()) return fmt::format("[{}]{}", fmt::join(index, ", "), step);
  std::vector<std::string> parts;
  parts.reserve(index.size());
  for (size_t axis = 0; axis < index.size(); ++axis)
    parts.push_back(fmt::format("{} {}", name_of_axis(finding, axis), index[axis]));
  return fmt::format("{}{}", fmt::join(parts, ", "), step);
}

std::string describe(const Pattern& pattern, const Finding& finding) {
  static const std::map<std::string, std::string> phrases = {
      {"prefill", "not in single-token decode"}, {"decode", "only in single-token decode"},
      {"cached", "only after the first step"},   {"zero", "the wrong values are all 0"},
      {"nan", "the wrong values are all NaN"},   {"inf", "the wrong values are all infinite"}};
  std::vector<std::string> parts;
  if (pattern.factor) parts.push_back(fmt::format("a constant factor of {:.5g}", *pattern.factor));
  for (const std::string& key : {pattern.values, pattern.phase}) {
    if (phrases.contains(key)) parts.push_back(phrases.at(key));
  }
  std::vector<Stretch> sequences;
  for (const int32_t sequence : pattern.sequences) {
    const auto number = static_cast<size_t>(sequence);
    if (sequences.empty() || sequences.back().last + 1 != number)
      sequences.push_back({number, number});
    sequences.back().last = number;
  }
  if (!sequences.empty()) parts.push_back("only in " + list_of(sequences, "sequence"));
  if (!pattern.positions.empty()) parts.push_back(list_of(pattern.positions, "position"));
  if (pattern.columns.size() == 1 &&
      pattern.columns[0].last - pattern.columns[0].first + 1 == pattern.width) {
    parts.emplace_back("every column");
  } else if (!pattern.columns.empty()) {
    parts.push_back(fmt::format("{} (of {})", list_of(pattern.columns, "column"), pattern.width));
  }
  for (size_t axis = 0; axis < pattern.axes.size(); ++axis) {
    if (pattern.axes[axis].size > 1)
      parts.push_back(
          fmt::format("{}: {}", name_of_axis(finding, axis), describe(pattern.axes[axis])));
  }
  return fmt::format("{}", fmt::join(parts, "; "));
}

void add_cause(std::vector<Line>& lines, const Finding& finding, bool is_the_first) {
  if (const auto& cause = finding.cause) {
    lines.push_back({"cause", fmt::format("{}: {}", cause->name, cause->summary)});
    lines.push_back({"advice", cause->advice, Tone::Plain, !is_the_first});
    if (!finding.index) return;
  } else if (!finding.candidates.empty()) {
    lines.push_back({"may be", fmt::format("{}", fmt::join(finding.candidates, " or "))});
  }
  const std::string pattern =
      finding.pattern && !finding.is_choice ? describe(*finding.pattern, finding) : "";
  if (!pattern.empty()) lines.push_back({"pattern", pattern});
}

void add_places(std::vector<Line>& lines, const FoldedFault& fault) {
  if (fault.places.size() == 1) return;
  if (fault.is_independent) return lines.push_back({"shows at", by_site(fault.places)});
  lines.push_back({"after it", by_site({fault.places.begin() + 1, fault.places.end()})});
}

// That sign means nothing, and JSON does not keep it.
double without_sign_of_nan(double value) { return std::isnan(value) ? std::abs(value) : value; }

std::string describe_choice(const Finding& finding) {
  if (finding.ratio > 1e30)
    return fmt::format("it chose {:.9g}, which is no expert, is there twice, or is ruled out",
                       without_sign_of_nan(finding.actual));
  return fmt::format(
      "it chose expert {} over expert {}, which leads by {:.3g} times what a near tie allows",
      finding.actual, finding.expected, finding.ratio);
}

void add_logprob(std::vector<Line>& lines, const Finding& first) {
  lines.push_back(
      {"token", fmt::format("position {} of reply {}, after id {}{}", first.position,
                            first.sequence, first.token,
                            first.token_text ? fmt::format(" \"{}\"", *first.token_text) : "")});
  lines.push_back(
      as_detail({"logprob",
                 fmt::format("of id {}: expected {:.6g}, {}", first.column,
                             without_sign_of_nan(first.expected),
                             first.actual == -HUGE_VAL
                                 ? "but it is not among the likeliest"
                                 : fmt::format("got {:.6g}", without_sign_of_nan(first.actual)))}));
}

// If not, its cause's evidence says it all.
bool has_a_value(const Finding& finding) {
  return finding.method != "server" && finding.method != "processor";
}

void add_value(std::vector<Line>& lines, const Finding& first) {
  if (first.method.starts_with("max_") || first.method.starts_with("min_")) {
    return lines.push_back({"limit", fmt::format("{} is {:.3g}, and the logits give {:.3g}",
                                                 first.method, first.limit, first.actual)});
  }
  if (!has_a_value(first)) return;
  if (first.method == "replies") return add_logprob(lines, first);
  if (!first.index)
    lines.push_back(
        {"token",
         fmt::format("position {}{} in step {}: id {}{}", first.position,
                     first.sequence == 0 ? "" : fmt::format(" of sequence {}", first.sequence),
                     first.step, first.token,
                     first.token_text ? fmt::format(" \"{}\"", *first.token_text) : "")});
  const std::string values =
      fmt::format("expected {:.9g}, got {:.9g}", without_sign_of_nan(first.expected),
                  without_sign_of_nan(first.actual));
  if (first.place.site == "tokens" || first.place.site == "positions")
    return lines.push_back({"value", values});

  const std::string head = first.head_count > 0 ? fmt::format("head {}, ", first.head) : "";
  const std::string place = first.index ? describe_index(first, *first.index)
                                        : fmt::format("{}column {}", head, first.column);
  if (first.is_choice) {
    lines.push_back({"choice", describe_choice(first)});
  } else {
    // Without tokens, only this line says where the value is.
    lines.push_back({"value", fmt::format("{}: {}", place, values), Tone::Plain, !first.index});
    lines.push_back({"error", size_of_error(first)});
  }
  if (first.rank)
    lines.push_back({"rank", fmt::format("{}{}", *first.rank,
                                         first.is_partial_sum ? ", in its part of the sum" : "")});
  if (first.tensor) lines.push_back({"tensor", *first.tensor});
  if (first.module) lines.push_back({"module", *first.module});
  if (!first.index)
    lines.push_back(
        as_detail({"extent", fmt::format("{} of {} wrong at this site", first.wrong_rows,
                                         counted(first.rows, "row"))}));
  if (first.after) {
    lines.push_back(
        {"span", fmt::format("the fault is here, or in a site that was not judged after {}",
                             name_of(*first.after))});
  }
}

}  // namespace

std::vector<FoldedFault> fold(const Verdict& verdict) {
  const bool independent = verdict.method == "replay" || verdict.method == "replies";
  std::vector<FoldedFault> faults;
  std::map<std::string, size_t> index_of;
  for (const Finding& finding : verdict.findings) {
    const auto [entry, is_new] =
        index_of.try_emplace(independent ? fold_key(finding) : "", faults.size());
    if (is_new) faults.push_back({&finding, {}, independent});
    faults[entry->second].places.push_back(finding.place);
  }
  return faults;
}

std::string name_of(const Place& place) {
  return place.layer ? fmt::format("layer {}, {}", *place.layer, place.site) : place.site;
}

std::vector<std::vector<size_t>> group_by_site(const std::vector<Place>& places) {
  using Groups = std::list<std::vector<size_t>>;
  Groups groups;
  Groups fresh;  // the latest sites, while they are all new and of one layer
  std::map<std::pair<std::string, bool>, Groups::iterator> known;
  for (size_t index = 0; index < places.size(); ++index) {
    const Place& place = places[index];
    if (index > 0 && place.layer != places[index - 1].layer) groups.splice(groups.end(), fresh);
    const auto [group, is_new] = known.try_emplace({place.site, place.layer.has_value()});
    if (is_new) {
      group->second = fresh.emplace(fresh.end());
    } else if (fresh.empty() || group->second->front() < fresh.front().front()) {
      groups.splice(group->second, fresh);
    }
    group->second->push_back(index);
  }
  groups.splice(groups.end(), fresh);
  // An engine's own graph may go back to an earlier layer.
  for (std::vector<size_t>& group : groups)
    std::ranges::stable_sort(group, {}, [&](size_t index) { return places[index].layer; });
  return {groups.begin(), groups.end()};
}

std::string by_site(const std::vector<Place>& places) {
  const auto groups = group_by_site(places);
  std::vector<std::string> parts;
  for (const std::vector<size_t>& group : groups) {
    const std::string& site = places[group.front()].site;
    std::vector<size_t> layers;
    for (const size_t index : group) {
      if (places[index].layer) layers.push_back(static_cast<size_t>(*places[index].layer));
    }
    if (parts.size() == most_listed) {
      parts.push_back(fmt::format("and {} more", groups.size() - most_listed));
      break;
    }
    parts.push_back(layers.empty()
                        ? site
                        : fmt::format("{} in layer{} {}", site, layers.size() > 1 ? "s" : "",
                                      number_ranges(layers)));
  }
  return fmt::format("{}", fmt::join(parts, "; "));
}

std::string where_is(const Finding& finding) {
  if (!finding.experts.empty())
    return fmt::format("{}, expert{} {}", name_of(finding.place),
                       finding.experts.size() > 1 ? "s" : "", number_ranges(finding.experts));
  if (finding.heads.empty()) return name_of(finding.place);
  return fmt::format("{}, head{} {} (of {})", name_of(finding.place),
                     finding.heads.size() > 1 ? "s" : "", number_ranges(finding.heads),
                     finding.head_count);
}

std::vector<Line> outline_of(const FoldedFault& fault) {
  std::vector<Line> lines;
  add_cause(lines, *fault.first, false);
  add_places(lines, fault);
  return lines;
}

std::vector<Line> details_of(const FoldedFault& fault) {
  std::vector<Line> lines;
  add_cause(lines, *fault.first, true);
  if (fault.first->cause)
    lines.push_back(
        {"evidence", fault.first->cause->evidence, Tone::Plain, has_a_value(*fault.first)});
  add_value(lines, *fault.first);
  add_places(lines, fault);
  return lines;
}

}  // namespace lockstep::reports
