#include "harness/replay/gains.hpp"

#include <fmt/format.h>

#include "harness/numerics/noise.hpp"

namespace lockstep {
namespace {

constexpr double least_gain = 1e-4;  // that is worth a warning

double roundoff_of(const Numerics& numerics) {
  return std::max({storage_roundoff(numerics), info(numerics.precision).roundoff, least_gain});
}

double by_chance(const reference::Node& node, const GainFit& head) {
  // All the values of one head of attention's result come from the same rounded probabilities.
  const bool share_an_error = reference::kind_of(node.op) == reference::OpKind::Attention &&
                              !node.type.has(reference::AxisMark::Key);
  return head.by_chance(share_an_error ? static_cast<double>(node.type.row().width) : 1);
}

std::string in_words(const reference::Node& node, size_t head, const GainFit& fit) {
  return fmt::format("{}{} is within the noise but {:.2g}% too {} on average", node.site.path(),
                     node.type.row().heads > 0 ? fmt::format(", head {},", head) : "",
                     100 * std::abs(fit.excess()), fit.excess() > 0 ? "large" : "small");
}

std::optional<std::string> gain_of_site(const reference::Node& node,
                                        const std::vector<GainFit>& heads,
                                        const Numerics& numerics) {
  for (size_t head = 0; head < heads.size(); ++head) {
    if (std::abs(heads[head].excess()) > roundoff_of(numerics) + by_chance(node, heads[head]))
      return in_words(node, head, heads[head]);
  }
  return std::nullopt;
}

// Cutting bits off makes a value 0.7 roundoffs too small on average. A rounded constant could do
// the same to one site, but products have none, so it is sought in all of them together.
std::optional<std::string> truncation_of(const GainFit& products, const Numerics& numerics) {
  const double least_bias = storage_roundoff(numerics) / 3;
  if (least_bias < least_gain || -products.excess() <= least_bias + products.by_chance(1))
    return std::nullopt;
  return fmt::format(
      "products are within the noise but {:.2g}% too small on average, as if they were truncated "
      "to {} instead of rounded",
      -100 * products.excess(), info(numerics.precision).name);
}

}  // namespace

void judge_gains(const ReplayPlan& plan, size_t index, const Tally& tally,
                 SiteJudgement& judgement) {
  // An op may round a few constants badly, or cut bits off a few times.
  constexpr double most_roundoffs = 3;
  constexpr double most_noises = 2;
  // A gain near the limit fails a few values by chance, which would mislead as to where it is.
  constexpr double barely_failing = 1.25;
  const reference::Node& node = plan.graph[index];
  if (!judgement.result.judged() || judgement.result.ratio > barely_failing ||
      plan.has_computed_input(index) || node.type.dtype == reference::Dtype::Integer)
    return;
  const double roundoff = roundoff_of(numerics_at(node, plan.options.numerics));
  std::vector<double> ratios;
  for (const GainFit& head : judgement.gains) {
    const double limit = std::max(most_roundoffs * roundoff, most_noises * head.excess_of_noise()) +
                         by_chance(node, head);
    ratios.push_back(std::abs(head.excess()) / limit);
    judgement.least_factor = std::min(judgement.least_factor, limit);
  }
  const auto worst = static_cast<size_t>(std::ranges::max_element(ratios) - ratios.begin());
  if (!(ratios[worst] > std::max(1.0, judgement.result.ratio))) return;
  tally.fail_heads(ratios, judgement);
  judgement.remark = in_words(node, worst, judgement.gains[worst]);
}

std::vector<std::string> gain_warnings(const ReplayPlan& plan,
                                       const std::vector<SiteJudgement>& judgements) {
  const Numerics& numerics = plan.options.numerics;
  std::vector<std::string> warnings;
  GainFit products;
  for (const SiteJudgement& judgement : judgements) {
    if (judgement.finding || plan.has_computed_input(plan.index_of(judgement.site))) continue;
    const reference::Node& node = plan.graph[plan.index_of(judgement.site)];
    if (reference::kind_of(node.op) == reference::OpKind::Product) {
      for (const GainFit& head : judgement.gains) products.add(head);
    }
    if (const auto warning = gain_of_site(node, judgement.gains, numerics_at(node, numerics)))
      warnings.push_back(*warning);
  }
  if (const auto warning = truncation_of(products, numerics))
    warnings.insert(warnings.begin(), *warning);
  return warnings;
}

}  // namespace lockstep
