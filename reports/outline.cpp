#include "reports/outline.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <functional>

#include "reports/replies.hpp"
#include "reports/wording.hpp"

namespace lockstep::reports {
namespace {

// JSON holds any figure that is not finite as `infinite_ratio`, and a report must read the same
// whether or not its verdict was stored.
double shown(double figure) { return bounded(figure) >= infinite_ratio ? INFINITY : figure; }

std::vector<Place> places_with(const Verdict& verdict, SiteStatus status) {
  std::vector<Place> places;
  for (const SiteResult& site : verdict.sites) {
    if (site.status == status) places.push_back(site.place);
  }
  return places;
}

std::vector<Block> describe_faults(const Verdict& verdict) {
  constexpr size_t most_shown = 8;
  const std::vector<FoldedFault> faults = fold(verdict);
  std::vector<Block> blocks;
  for (size_t i = 0; i < std::min(faults.size(), most_shown); ++i) {
    blocks.push_back({i == 0 ? "DIVERGED" : "Also",
                      fmt::format(" at {}", where_is(*faults[i].first)),
                      i == 0 ? details_of(faults[i]) : outline_of(faults[i]), Tone::Bad});
  }
  if (faults.size() > most_shown)
    blocks.push_back({"", fmt::format("And {} more", faults.size() - most_shown), {}});
  return blocks;
}

std::string tokens_judged(const Verdict& verdict) {
  const size_t judged = verdict.judged_rows.value_or(verdict.rows);
  return (judged < verdict.rows ? fmt::format("{} of ", judged) : "") +
         counted(verdict.rows, "token");
}

// What a pass does not cover, and the numerics that it takes on the engine's word.
std::string caveats_of(const Verdict& verdict) {
  std::string text = verdict.reaches_logits || !verdict.is_of_tokens ? "" : ", without the logits";
  if (verdict.shard)
    text = fmt::format(", in shard {} of {} alone", verdict.shard->index, verdict.shard->count);
  if (!verdict.numerics || verdict.method == "exact" || verdict.method == "tolerance") return text;
  const NumericsUsed& used = *verdict.numerics;
  std::vector<std::string> declared = used.declared;
  if (used.source == "trace") declared.insert(declared.begin(), used.precision);
  if (used.source == "inferred") text += fmt::format(" (inferred: {})", used.precision);
  if (used.source == "assumed")
    text += fmt::format(" (assumed: {})", used.profile.empty() ? used.precision : used.profile);
  if (!declared.empty()) text += fmt::format(" (declared: {})", fmt::join(declared, ", "));
  return text;
}

std::string what_agrees(const Verdict& verdict) {
  if (const auto& sweep = verdict.sweep)
    return fmt::format("{} agree on {}", counted(sweep->runs, "run"),
                       counted(sweep->rows, "token"));
  if (verdict.replies)
    return fmt::format("the logprobs of {} agree, in {}", tokens_judged(verdict),
                       counted_replies(verdict.replies->count));
  if (!verdict.invariants.empty())
    return fmt::format("all {} invariants hold on {}", verdict.invariants.size(),
                       tokens_judged(verdict));
  return fmt::format("{} agree{}{}", counted(verdict.judged(), "site"),
                     verdict.judged() == 1 ? "s" : "",
                     verdict.is_of_tokens ? " on " + tokens_judged(verdict) : "");
}

std::string describe_method(const Verdict& verdict) {
  if (verdict.method == "replay")
    return fmt::format("replay of each op in f64 from the trace's own inputs ({} products)",
                       verdict.products);
  if (verdict.method == "replies")
    return "the logprobs of replies, beside those of the reference on the same tokens";
  if (verdict.method == "golden")
    return "the golden's limits on drift; replay, with --model, is sharper and names causes";
  if (verdict.method == "drift")
    return "a general drift limit, the weakest test; give --model for replay";
  return verdict.method == "exact" ? "exact equality" : "the tolerance given";
}

Block describe_pass(const Verdict& verdict) {
  Block block{"PASS",
              ": " + what_agrees(verdict) + caveats_of(verdict) + on_trust(verdict),
              {},
              Tone::Good};
  if (verdict.sweep || !verdict.invariants.empty()) return block;
  const auto last =
      std::find_if(verdict.sites.rbegin(), verdict.sites.rend(), std::mem_fn(&SiteResult::judged));
  if (!verdict.reaches_logits && verdict.is_of_tokens && !verdict.shard &&
      last != verdict.sites.rend())
    block.lines.push_back(
        as_detail({"but", "the logits were not judged, nor anything after " + name_of(last->place),
                   Tone::Doubtful}));
  if (verdict.sees)
    block.lines.push_back(
        {"sees",
         fmt::format("an error of {:.2g} in one attention's or FFN's output, relative to its size",
                     *verdict.sees)});
  if (verdict.method == "golden" || verdict.method == "drift")
    block.lines.push_back({"held to", describe_method(verdict)});
  const auto closest = std::ranges::max_element(verdict.sites, {}, &SiteResult::ratio);
  if (closest != verdict.sites.end() && closest->ratio > 0 && !verdict.replies)
    block.lines.push_back(
        as_detail({"closest", fmt::format("{}, at {:.2g} of the limit", name_of(closest->place),
                                          closest->ratio)}));
  return block;
}

Block describe_bisection(const Bisection& bisection) {
  Block block{
      "",
      fmt::format("Shrunk from {} to {} in {}", bisection.original_rows,
                  counted(bisection.tokens.size(), "token"), counted(bisection.trials, "run")),
      {{"input", fmt::format("--tokens {} --steps {}", fmt::join(bisection.tokens, ","),
                             fmt::join(bisection.steps, ","))}}};
  const auto& blame = bisection.blame;
  if (!blame) return block;
  const char* result =
      blame->recovers ? "proved: the logits recover" : "not proved: the logits are still wrong";
  if (!blame->showed) result = "not proved: the fault does not show in the logits";
  block.lines.push_back({"blame", result});
  block.lines.push_back(
      {"", fmt::format("with the reference's {}, their drift goes from {:.2g} to {:.2g}",
                       by_site(blame->replaced), shown(blame->drift_before),
                       shown(blame->drift_after))});
  return block;
}

// "1-9, 15-17"
std::string as_ranges(const std::set<size_t>& numbers) {
  std::string text;
  for (const size_t number : numbers) {
    if (!numbers.contains(number - 1)) {
      text += fmt::format("{}{}", text.empty() ? "" : ", ", number);
    } else if (!numbers.contains(number + 1)) {
      text += fmt::format("-{}", number);
    }
  }
  return text;
}

Block describe_sweep(const Sweep& sweep) {
  Block block{"",
              fmt::format("Swept {} in {}", counted(sweep.models.size(), "model"),
                          counted(sweep.runs, "run")),
              {{"sizes", fmt::format("steps and contexts of {}", as_ranges(sweep.sizes))}}};
  for (const std::string& model : sweep.models) {
    std::set<size_t> rows;
    std::set<size_t> contexts;
    for (const SweepFailure& failure : sweep.failures) {
      if (failure.model != model) continue;
      rows.insert(failure.rows);
      contexts.insert(failure.context);
    }
    block.lines.push_back({rows.empty() ? "passes" : "fails", model, Tone::Plain, rows.empty()});
    if (rows.empty()) continue;
    block.lines.push_back({"", "in steps of " + as_ranges(rows)});
    block.lines.push_back({"", "that end at contexts of " + as_ranges(contexts)});
  }
  return block;
}

Block describe_gate(const Verdict& verdict) {
  const Gate& gate = *verdict.gate;
  const auto failing = std::ranges::count_if(gate.cases, &GateCase::fails);
  const auto passing = std::ranges::count(gate.cases, Outcome::Pass,
                                          [](const GateCase& one) { return one.verdict.outcome; });
  const auto skipped = std::ssize(gate.cases) - failing - passing;
  constexpr std::array marks = {"PASS", "DIVERGED", "NOT JUDGED"};
  constexpr std::array tones = {Tone::Good, Tone::Bad, Tone::Doubtful};
  Block block{
      marks.at(static_cast<size_t>(verdict.outcome)),
      fmt::format(": {} of {} {}{}{}{}", failing > 0 ? failing : passing,
                  counted(gate.cases.size(), "case"), failing > 0 ? "failed" : "passed",
                  skipped > 0 ? fmt::format(", {} skipped", skipped) : "",
                  gate.shards > 1 ? fmt::format(" (shard {}/{})", gate.shard, gate.shards) : "",
                  on_trust(verdict)),
      {},
      tones.at(static_cast<size_t>(verdict.outcome))};
  if (verdict.outcome == Outcome::Error) block.lines.push_back({"reason", verdict.error});
  for (const std::string& update : gate.updates) block.lines.push_back({"golden", update});
  return block;
}

Block describe_drift(const Verdict& verdict) {
  Block block{"", "Drift from the expected run", {}};
  if (const auto& drift = verdict.logit_drift) {
    block.lines = {
        {"logits", fmt::format("off by up to {:.2g} ({:.2g} of a row); KL mean {:.2g}, max {:.2g}",
                               shown(drift->largest_difference), shown(drift->relative),
                               shown(drift->mean_kl), shown(drift->largest_kl))}};
    if (drift->knows_top)
      block.lines.push_back({"top token", fmt::format("the same in {} of {}", drift->same_top,
                                                      counted(drift->rows, "row"))});
  }
  constexpr size_t per_line = 8;
  for (size_t i = 0; i < verdict.layer_drift.size(); ++i) {
    if (i % per_line == 0) block.lines.push_back({i == 0 ? "by layer" : "", ""});
    const LayerDrift& drift = verdict.layer_drift[i];
    block.lines.back().text += fmt::format("{}{}: {:.0e}", i % per_line == 0 ? "" : "  ",
                                           drift.layer, shown(drift.relative));
  }
  return block;
}

// What a fault in the model's arithmetic does to its output.
std::string effect_of(const Verdict& verdict) {
  if (verdict.outcome != Outcome::Diverged || !verdict.logit_drift) return "";
  const std::string& site = verdict.findings.front().place.site;
  if (site == "tokens" || site == "positions") return "";
  const LogitDrift& drift = *verdict.logit_drift;
  std::vector<std::string> parts;
  if (drift.knows_top)
    parts.push_back(fmt::format("the top token changes in {} of {}", drift.rows - drift.same_top,
                                counted(drift.rows, "row")));
  if (verdict.replies) {
    parts.push_back(
        fmt::format("the mean KL from the reference is {:.2g}, where rounding gives about {:.2g}",
                    shown(drift.mean_kl), shown(verdict.replies->kl_of_rounding)));
  } else if (drift.same_top == drift.rows) {
    parts.push_back(
        fmt::format("the logits move by up to {:.2g}", shown(drift.largest_difference)));
  }
  return fmt::format("{}", fmt::join(parts, "; "));
}

Block describe_coverage(const Verdict& verdict) {
  std::vector<Line> lines;
  if (!verdict.model.empty()) lines.push_back({"model", verdict.model});
  if (!verdict.graph.empty()) lines.push_back({"graph", verdict.graph});
  lines.push_back({"candidate", verdict.candidate});
  if (!verdict.engine.empty()) lines.push_back({"engine", verdict.engine});
  for (const std::string& fault : verdict.injected) lines.push_back({"planted", fault});
  if (!verdict.replies && verdict.is_of_tokens)
    lines.push_back({"input", fmt::format("{} in steps of {}", counted(verdict.rows, "token"),
                                          step_sizes(verdict.steps))});
  if (!verdict.method.empty()) lines.push_back({"method", describe_method(verdict)});
  if (const auto& numerics = verdict.numerics) {
    std::string more;
    for (const auto& [name, value] : {std::pair{"weights", numerics->weights},
                                      {"activations", numerics->activations},
                                      {"profile", numerics->profile}})
      more += value.empty() ? "" : fmt::format(", {} {}", name, value);
    lines.push_back(
        {"numerics", fmt::format("{}, {} cache, {} attention{} (source: {})", numerics->precision,
                                 numerics->kv, numerics->attention, more, numerics->source)});
  }
  if (verdict.replies) {
    for (const std::string& words : verdict.replies->assumed) lines.push_back({"assumed", words});
  } else {
    lines.push_back({"sites", fmt::format("{} judged; the {} {} among them", verdict.judged(),
                                          verdict.is_of_tokens ? "logits" : "outputs",
                                          verdict.reaches_logits ? "are" : "are NOT")});
  }
  for (const auto& [status, label] :
       {std::pair{SiteStatus::Unjudged, "too noisy"}, std::pair{SiteStatus::Missing, "missing"},
        std::pair{SiteStatus::Omitted, "left out"}}) {
    if (const auto places = places_with(verdict, status); !places.empty())
      lines.push_back({label, by_site(places)});
  }
  for (const std::string& note : verdict.notes) lines.push_back({"note", note});
  return {"", "What was judged", lines};
}

std::string gist_of(const Finding& finding) {
  return fmt::format("{}{}", name_of(finding.place),
                     finding.cause ? fmt::format(": {}", finding.cause->name) : "");
}

}  // namespace

std::string on_trust(const Verdict& verdict) {
  if (verdict.outcome != Outcome::Pass || verdict.trusted.empty()) return "";
  return fmt::format(" (on trust: {})", fmt::join(verdict.trusted, "; "));
}

CheckStatus status_of(Outcome outcome) {
  constexpr std::array statuses = {CheckStatus::Pass, CheckStatus::Diverged, CheckStatus::Error};
  return statuses.at(static_cast<size_t>(outcome));
}

std::string_view name_of(CheckStatus status) {
  constexpr std::array names = {"pass", "diverged", "error", "skipped"};
  return names.at(static_cast<size_t>(status));
}

std::vector<Block> conclusions_of(const Verdict& verdict) {
  if (verdict.gate) return {describe_gate(verdict)};
  std::vector<Block> faults = describe_faults(verdict);
  if (verdict.outcome == Outcome::Pass) faults = {describe_pass(verdict)};
  if (verdict.outcome == Outcome::Error)
    faults = {{"NOT JUDGED", "", {{"reason", verdict.error}}, Tone::Doubtful}};
  std::vector<Block> blocks = {faults.front()};
  if (verdict.replies)
    std::ranges::copy(lines_on_replies(verdict), std::back_inserter(blocks.front().lines));
  if (const std::string effect = effect_of(verdict); !effect.empty())
    blocks.front().lines.push_back({"effect", effect});
  for (const std::string& warning : verdict.warnings)
    blocks.front().lines.push_back({"warning", warning, Tone::Doubtful});
  if (verdict.bisection) blocks.push_back(describe_bisection(*verdict.bisection));
  if (verdict.sweep) blocks.push_back(describe_sweep(*verdict.sweep));
  if (verdict.replies && !verdict.replies->cuts.empty())
    blocks.push_back(describe_cuts(*verdict.replies));
  blocks.insert(blocks.end(), faults.begin() + 1, faults.end());
  return blocks;
}

std::vector<Check> checks_of(const Verdict& verdict) {
  std::vector<Check> checks;
  if (verdict.gate) {
    for (const GateCase& one : verdict.gate->cases) {
      std::string note = gist_of(one.verdict);
      for (const std::string& warning : one.verdict.warnings)
        note += fmt::format("; warning: {}", warning);
      checks.push_back({one.name,
                        one.is_skipped ? CheckStatus::Skipped : status_of(one.verdict.outcome),
                        one.fails(), note});
    }
    return checks;
  }
  for (const auto& [name, claim, method, first] : verdict.invariants) {
    checks.push_back(
        {name, first ? CheckStatus::Diverged : CheckStatus::Pass, first.has_value(),
         fmt::format(
             "{} ({}){}", claim, method,
             first ? fmt::format(": {}, position {}", gist_of(*first), first->position) : "")});
  }
  return checks;
}

std::vector<Block> background_of(const Verdict& verdict) {
  if (verdict.gate || verdict.rows == 0) return {};
  const Block drift = describe_drift(verdict);
  std::vector<Block> blocks;
  if (verdict.replies) blocks.push_back(describe_tests(*verdict.replies));
  if (!drift.lines.empty()) blocks.push_back(drift);
  blocks.push_back(describe_coverage(verdict));
  return blocks;
}

std::string gist_of(const Verdict& verdict) {
  if (verdict.outcome == Outcome::Error) return verdict.error;
  if (verdict.outcome == Outcome::Diverged) return gist_of(verdict.findings.front());
  if (verdict.replies) return what_agrees(verdict) + caveats_of(verdict) + on_trust(verdict);
  const std::string judged = verdict.sweep
                                 ? counted(verdict.sweep->runs, "run") + " judged"
                                 : fmt::format("{} judged on {}", counted(verdict.judged(), "site"),
                                               tokens_judged(verdict));
  return judged + caveats_of(verdict) + on_trust(verdict);
}

}  // namespace lockstep::reports
