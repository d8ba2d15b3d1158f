#include "reports/text.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "reports/site_map.hpp"
#include "reports/wording.hpp"

namespace lockstep::reports {
namespace {

constexpr size_t most_listed = 6;

std::string name_of(const Place& place) {
  return place.layer ? fmt::format("layer {}, {}", *place.layer, place.site) : place.site;
}

// "q_rope in layers 0-3; logits"
std::string by_site(const std::vector<Place>& places) {
  std::map<int, std::pair<std::string, std::vector<size_t>>> groups;
  for (const Place& place : places) {
    auto& [site, layers] = groups[place.order];
    site = place.site;
    if (place.layer) layers.push_back(static_cast<size_t>(*place.layer));
  }
  std::vector<std::string> parts;
  for (const auto& [order, group] : groups) {
    const auto& [site, layers] = group;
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

std::string size_of_error(const Finding& finding) {
  if (!std::isfinite(finding.expected))
    return "the expected value is not finite: look further upstream";
  if (!std::isfinite(finding.actual)) return "not a finite number";
  const double error = std::abs(finding.actual - finding.expected);
  if (finding.ratio >= infinite_ratio) return fmt::format("{:.3g}, where none is allowed", error);
  if (!finding.noise) return fmt::format("{:.3g} times the limit", finding.ratio);
  return fmt::format("{:.3g} times the rounding noise (the limit is {:.3g})",
                     error / *finding.noise, finding.limit / *finding.noise);
}

std::string describe_first(const Finding& first, const Palette& palette) {
  std::string where = name_of(first.place);
  if (!first.heads.empty()) {
    where += fmt::format(", head{} {} (of {})", first.heads.size() > 1 ? "s" : "",
                         number_ranges(first.heads), first.head_count);
  }
  std::string text = fmt::format("{} at {}\n", palette.bad("DIVERGED"), palette.strong(where));
  text += labelled(
      "token",
      fmt::format("position {}{} in step {}: id {}{}", first.position,
                  first.sequence == 0 ? "" : fmt::format(" of sequence {}", first.sequence),
                  first.step, first.token,
                  first.token_text ? fmt::format(" \"{}\"", *first.token_text) : ""));
  const std::string values =
      fmt::format("expected {:.9g}, got {:.9g}", first.expected, first.actual);
  if (first.place.site == "tokens" || first.place.site == "positions")
    return text + labelled("value", values);

  const std::string head = first.head_count > 0 ? fmt::format("head {}, ", first.head) : "";
  text += labelled("value", fmt::format("{}column {}: {}", head, first.column, values));
  text += labelled("error", size_of_error(first));
  text += labelled("extent", fmt::format("{} of {} wrong at this site", first.wrong_rows,
                                         counted(first.rows, "row")));
  if (first.after) {
    text +=
        labelled("span", fmt::format("the fault is here, or in a site that was not judged after {}",
                                     name_of(*first.after)));
  }
  return text;
}

std::string describe_outcome(const Verdict& verdict, const Palette& palette) {
  if (verdict.outcome == Outcome::Diverged) {
    std::vector<Place> others;
    for (size_t i = 1; i < verdict.findings.size(); ++i)
      others.push_back(verdict.findings[i].place);
    const bool independent = verdict.method == "replay";
    return describe_first(verdict.findings.front(), palette) +
           (others.empty() ? "" : labelled(independent ? "also" : "after it", by_site(others)));
  }
  if (verdict.outcome == Outcome::Error) return palette.doubtful("NOT JUDGED") + "\n";
  if (!verdict.invariants.empty()) {
    return fmt::format("{}: all {} invariants hold\n", palette.good("PASS"),
                       verdict.invariants.size());
  }
  std::string text =
      fmt::format("{}: {} agree{} on {}\n", palette.good("PASS"), counted(verdict.judged(), "site"),
                  verdict.judged() == 1 ? "s" : "", counted(verdict.rows, "token"));
  // What a pass does not cover belongs beside it.
  if (!verdict.reaches_logits)
    text += palette.doubtful(labelled("but", "the logits were not judged"));
  const auto noisy = std::ranges::count(verdict.sites, SiteStatus::Unjudged, &SiteResult::status);
  if (noisy > 0)
    text += palette.doubtful(labelled(
        "but", fmt::format("too noisy to judge: {}", counted(static_cast<size_t>(noisy), "site"))));
  const auto closest = std::ranges::max_element(verdict.sites, {}, &SiteResult::ratio);
  if (closest != verdict.sites.end() && closest->ratio > 0) {
    text += labelled("closest", fmt::format("{}, at {:.2g} of the limit", name_of(closest->place),
                                            closest->ratio));
  }
  return text;
}

std::string describe_invariants(const std::vector<Invariant>& invariants, const Palette& palette) {
  std::string text = "\n";
  for (const auto& [name, claim, method, first] : invariants) {
    text += fmt::format(
        "  {}  {:<11}{:<8}{}\n", first ? palette.bad("FAILS") : "holds", name, method,
        first ? fmt::format("{}: {}, position {}", claim, name_of(first->place), first->position)
              : claim);
  }
  return text;
}

std::string describe_drift(const Verdict& verdict) {
  std::string text;
  if (const auto& drift = verdict.logit_drift) {
    text += labelled(
        "logits",
        fmt::format("off by up to {:.2g} ({:.2g} of a row); KL mean {:.2g}, max {:.2g}",
                    drift->largest_difference, drift->relative, drift->mean_kl, drift->largest_kl));
    text += labelled("top token", fmt::format("the same in {} of {}", drift->same_top,
                                              counted(drift->rows, "row")));
  }
  constexpr size_t per_line = 8;
  for (size_t first = 0; first < verdict.layer_drift.size(); first += per_line) {
    std::string figures;
    for (size_t i = first; i < std::min(first + per_line, verdict.layer_drift.size()); ++i) {
      const LayerDrift& drift = verdict.layer_drift[i];
      figures += fmt::format("{}{}: {:.0e}", i == first ? "" : "  ", drift.layer, drift.relative);
    }
    text += labelled(first == 0 ? "by layer" : "", figures);
  }
  return text.empty() ? text : "\nDrift from the expected run\n" + text;
}

std::string describe_method(const Verdict& verdict) {
  if (verdict.method == "replay") {
    return fmt::format("replay of each op in f64 from the trace's own inputs ({} products)",
                       verdict.products);
  }
  if (verdict.method == "drift")
    return "a general drift limit, the weakest test; give --model for replay";
  return verdict.method == "exact" ? "exact equality" : "the tolerance given";
}

std::string describe_coverage(const Verdict& verdict) {
  std::string text = "\nWhat was judged\n";
  if (!verdict.model.empty()) text += labelled("model", verdict.model);
  text += labelled("candidate", verdict.candidate);
  for (const std::string& fault : verdict.injected) text += labelled("planted", fault);
  text += labelled("input", fmt::format("{} in steps of {}", counted(verdict.rows, "token"),
                                        step_sizes(verdict.steps)));
  if (!verdict.method.empty()) text += labelled("method", describe_method(verdict));
  if (const auto& numerics = verdict.numerics) {
    text += labelled("numerics",
                     fmt::format("{}, {} cache, {} attention (source: {})", numerics->precision,
                                 numerics->kv, numerics->attention, numerics->source));
  }
  text += labelled("sites", fmt::format("{} judged; the logits {} among them", verdict.judged(),
                                        verdict.reaches_logits ? "are" : "are NOT"));
  for (const auto& [status, label] :
       {std::pair{SiteStatus::Unjudged, "too noisy"}, std::pair{SiteStatus::Missing, "missing"},
        std::pair{SiteStatus::Omitted, "left out"}}) {
    std::vector<Place> places;
    for (const SiteResult& site : verdict.sites) {
      if (site.status == status) places.push_back(site.place);
    }
    if (!places.empty()) text += labelled(label, by_site(places));
  }
  for (const std::string& note : verdict.notes) text += labelled("note", note);
  return text;
}

}  // namespace

std::string render_text(const Verdict& verdict, bool colour) {
  const Palette palette{colour};
  std::string text = describe_outcome(verdict, palette);
  for (const std::string& warning : verdict.warnings)
    text += palette.doubtful(labelled("warning", warning));
  if (!verdict.invariants.empty()) text += describe_invariants(verdict.invariants, palette);
  const bool map_tells = verdict.invariants.empty() || verdict.outcome != Outcome::Pass;
  if (map_tells && !verdict.sites.empty())
    text.append("\n").append(render_site_map(verdict.sites, palette));
  return text + describe_drift(verdict) + describe_coverage(verdict);
}

}  // namespace lockstep::reports
