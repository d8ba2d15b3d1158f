#pragma once

#include "harness/diagnosis/scene.hpp"

namespace lockstep {

// The positive value of the hypothesis's parameter that best explains the scene, searched for from
// the best of `starts`, and given in as few digits as explain it as well.
double fit_parameter(const Scene& scene, Hypothesis hypothesis, const std::vector<double>& starts);

}  // namespace lockstep
