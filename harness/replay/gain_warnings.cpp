#include "harness/replay/gain_warnings.hpp"

#include <fmt/format.h>

#include "harness/numerics/noise.hpp"

namespace lockstep {
namespace {

constexpr double least_gain = 1e-4;  // that is worth a warning

std::optional<std::string> gain_of_site(const reference::Node& node,
                                        const std::vector<GainFit>& heads,
                                        const Numerics& numerics) {
  // All the values of one head of attention's result come from the same rounded probabilities.
  const bool share_an_error = reference::kind_of(node.op) == reference::OpKind::Attention &&
                              !node.type.has(reference::AxisMark::Key);
  const RowShape shape = node.type.row();
  const double correlated = share_an_error ? static_cast<double>(shape.width) : 1;
  const double roundoff =
      std::max({storage_roundoff(numerics), info(numerics.precision).roundoff, least_gain});
  const auto head = std::ranges::find_if(
      heads, [&](const GainFit& fit) { return fit.is_significant(roundoff, correlated); });
  if (head == heads.end()) return std::nullopt;
  return fmt::format("{}{} is within the noise but {:.2g}% too {} on average", node.site.path(),
                     shape.heads > 0 ? fmt::format(", head {},", head - heads.begin()) : "",
                     100 * std::abs(head->excess()), head->excess() > 0 ? "large" : "small");
}

// Cutting bits off makes a value 0.7 roundoffs too small on average. A rounded constant could do
// the same to one site, but products have none, so it is sought in all of them together.
std::optional<std::string> truncation_of(const GainFit& products, const Numerics& numerics) {
  const double least_bias = storage_roundoff(numerics) / 3;
  if (least_bias < least_gain || products.excess() > 0 || !products.is_significant(least_bias, 1))
    return std::nullopt;
  return fmt::format(
      "products are within the noise but {:.2g}% too small on average, as if they were truncated "
      "to {} instead of rounded",
      -100 * products.excess(), info(numerics.precision).name);
}

}  // namespace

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
