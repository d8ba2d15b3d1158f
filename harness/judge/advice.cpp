#include "harness/judge/advice.hpp"

#include "base/error.hpp"
#include "base/progress.hpp"
#include "harness/causes/faults.hpp"
#include "harness/findings/tally.hpp"

namespace lockstep {
namespace {

using reports::Verdict;

struct Suggestion {
  std::string option;
  std::string condition;  // completes "give that if ..."
  JudgeOptions options;
};

Suggestion other_order(QkOrder used, JudgeOptions options) {
  options.qk_order = used == QkOrder::Halves ? QkOrder::Interleaved : QkOrder::Halves;
  return {fmt::format("--qk-order {}", name_of(*options.qk_order)),
          "the engine keeps the columns of Q and K in that order", options};
}

// The first layer's or the last's, for a site outside the layers.
reports::Shard shard_with(Site site, const Verdict& verdict) {
  int layers = 1;
  bool follows_a_layer = false;
  for (const reports::SiteResult& one : verdict.sites) {
    if (site_at(one.place) == site) follows_a_layer = layers > 1;
    layers = std::max(layers, one.place.layer.value_or(0) + 1);
  }
  const auto count = static_cast<size_t>(layers);
  return {follows_a_layer ? count : 1, count};
}

// From the finest to the coarsest, as a coarse one passes more.
std::vector<Suggestion> other_numerics(const Verdict& verdict, const Trace& trace,
                                       const JudgeOptions& options, Site first) {
  std::vector<Suggestion> found;
  const auto add = [&](std::string option, std::string condition) -> JudgeOptions& {
    found.push_back({std::move(option), std::move(condition), options});
    return found.back().options;
  };
  const reports::NumericsUsed& used = verdict.numerics.value();
  const Precision precision = parse_precision(used.precision);

  std::vector<std::string> ignored = widening_settings(trace.info.numerics);
  if (options.precision || options.profile != nullptr) {
    if (!ignored.empty()) {
      add(fmt::format("--numerics {}", fmt::join(ignored, " --numerics ")),
          "the engine may round as its trace declares")
          .numerics = numerics_from_words(ignored, options.numerics);
    }
    if (!options.cache && !trace.info.kv.empty() && trace.info.kv != used.kv)
      add("--kv " + trace.info.kv, "the engine may have the cache that its trace declares").cache =
          trace.info.kv;
  }
  if (precision == Precision::F16) {
    add("--numerics flush_to_zero", "the engine takes the smallest f16 values as 0").numerics =
        numerics_from_words({"flush_to_zero"}, options.numerics);
  }
  const bool reads_cache =
      first.layout() == SiteLayout::Keys || first.name == SiteKind::AttnContext;
  if (reads_cache && !options.cache && trace.info.kv.empty()) {
    for (const char* cache : {"f16", "bf16", "q8_0", "fp8", "fp8_e5m2", "q4_0"})
      add(fmt::format("--kv {}", cache), "the engine's cache is of that type").cache = cache;
  }
  for (const auto& [name, scheme] :
       {std::pair{"weights", used.weights}, {"activations", used.activations}}) {
    if (scheme.empty() || scheme == "none" || scheme.ends_with(":noise")) continue;
    add(fmt::format("--{} {}:noise", name, scheme),
        "the engine finds its scales in a way of its own")
        .numerics =
        numerics_from_words({fmt::format("{}={}:noise", name, scheme)}, options.numerics);
  }
  // Values in f32 do not show what went into them: the residual stream may be the only f32 part.
  if (!options.precision && trace.info.precision.empty() && precision == Precision::F32) {
    for (const Precision coarser : {Precision::F16, Precision::Bf16}) {
      add(fmt::format("--precision {}", info(coarser).name),
          "the engine computes in that type and keeps only some tensors in f32")
          .precision = coarser;
    }
  }
  return found;
}

}  // namespace

void suggest_option(Verdict& verdict, const Trace& trace, QkOrder order_used,
                    const JudgeOptions& options,
                    const std::function<Verdict(const JudgeOptions&)>& judge) {
  if (!options.names_causes || verdict.findings.empty() || !verdict.numerics) return;
  const reports::Finding& first = verdict.findings.front();
  const Site site = site_at(first.place);
  if (first.is_pooled || site.name.is_input()) return;

  const auto passes = [&](JudgeOptions other) {
    other.names_causes = other.audits = false;
    other.allow_partial = true;
    const auto agrees = [&] {
      // Where noise hides the site that failed, the pass says nothing.
      const Verdict again = judge(other);
      return again.outcome == reports::Outcome::Pass &&
             std::ranges::any_of(again.sites, [&](const reports::SiteResult& one) {
               return one.judged() && site_at(one.place) == site;
             });
    };
    try {
      // The layer that failed is tried first, as most suggestions fail there.
      const JudgeOptions whole = other;
      if (site.layer != no_layer) other.filter = other.filter.within_layer(site.layer);
      if (site.layer == no_layer && !other.shard) other.shard = shard_with(site, verdict);
      if (!agrees()) return false;
      other = whole;
      return agrees();
    } catch (const Error&) {
      throw_if_interrupted();
      return false;
    }
  };
  const auto suggest = [&](const Suggestion& suggestion) {
    if (!passes(suggestion.options)) return false;
    verdict.warnings.insert(verdict.warnings.begin(),
                            fmt::format("{}every site agrees with {}; give that if {}",
                                        options.shard ? "in the first shard that fails, " : "",
                                        suggestion.option, suggestion.condition));
    return true;
  };

  if (site.layout() == SiteLayout::RotaryHeads && suggest(other_order(order_used, options))) {
    // The values are right and only laid out otherwise, so no fault is to blame.
    for (reports::Finding& finding : verdict.findings) {
      finding.cause.reset();
      finding.candidates.clear();
    }
    return;
  }
  // Wider limits would also pass any small fault, so one that has been proved gets no such advice.
  if (first.cause && !fault_named(first.cause->name).traits.may_be_meant) return;
  for (const Suggestion& suggestion : other_numerics(verdict, trace, options, site)) {
    if (suggest(suggestion)) return;
  }
}

}  // namespace lockstep
