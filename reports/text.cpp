#include "reports/text.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "reports/findings.hpp"
#include "reports/site_map.hpp"
#include "reports/wording.hpp"

namespace lockstep::reports {
namespace {

std::string lines_of(const std::vector<Line>& lines) {
  std::string text;
  for (const auto& [label, content] : lines) text += labelled(label, content);
  return text;
}

std::string describe_faults(const Verdict& verdict, const Palette& palette) {
  constexpr size_t most_shown = 8;
  const std::vector<FoldedFault> faults = fold(verdict);
  std::string text =
      fmt::format("{} at {}\n{}", palette.bad("DIVERGED"),
                  palette.strong(where_is(*faults[0].first)), lines_of(details_of(faults[0])));
  for (size_t i = 1; i < std::min(faults.size(), most_shown); ++i) {
    text += fmt::format("\n{} at {}\n{}", palette.bad("Also"), where_is(*faults[i].first),
                        lines_of(outline_of(faults[i])));
  }
  if (faults.size() > most_shown)
    text += fmt::format("\nAnd {} more\n", faults.size() - most_shown);
  return text;
}

std::string describe_outcome(const Verdict& verdict, const Palette& palette) {
  if (verdict.outcome == Outcome::Diverged) return describe_faults(verdict, palette);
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
    text += labelled(
        "numerics",
        fmt::format("{}, {} cache, {} attention{} (source: {})", numerics->precision, numerics->kv,
                    numerics->attention,
                    numerics->profile.empty() ? "" : fmt::format(", profile {}", numerics->profile),
                    numerics->source));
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
