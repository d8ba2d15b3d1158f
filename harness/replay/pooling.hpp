#pragma once

#include "harness/findings/tally.hpp"
#include "harness/replay/responses.hpp"

// Across several layers, noise is large and a single value says little. Such a span is also judged
// by all its errors together: by their size, and by whether they lean the way that a likely fault
// would move them. docs/method.md gives the limits.
namespace lockstep {

// Some rows of a site, by row.
struct RowErrors {
  std::vector<double> errors;
  std::vector<double> noise;
};
using SiteErrors = std::map<size_t, RowErrors>;

// For single values, in units of the noise. It grows with their number in a span across layers.
double limit_of_values(const ReplayPlan& plan, size_t index);
// For the mean over the rows of their RMS error. It is infinite within one layer.
double limit_of_rms(const ReplayPlan& plan, size_t index);

// A row of a slope in units of the noise, without what the site's errors are allowed anyway.
std::vector<double> in_units_of_noise(const reference::Node& node, std::span<const double> slope,
                                      std::span<const double> noise);

// For the first rows of the spans across layers. It carries nothing if the plan has none.
Responses likely_faults(const ReplayPlan& plan, const Recomputer& recomputer, RowRange nodes);

// Gives a site whose values all pass a finding, if together they do not.
void judge_pooled(const ReplayPlan& plan, size_t index, const Responses& faults,
                  const SiteErrors& errors, SiteJudgement& judgement);

}  // namespace lockstep
