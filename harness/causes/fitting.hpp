#pragma once

#include "harness/causes/test_rows.hpp"

namespace lockstep {

// The value of a hypothesis that best explains some cells, sought from the best of `starts`. It
// keeps that one's sign, and stays within the range of the hypothesis's own starts. With `is_final`
// it is the value of fewest digits that explains them as well.
double fitted_value(const TestRows& tested, const Cells& cells, Hypothesis hypothesis,
                    const std::vector<double>& starts, bool is_final);

}  // namespace lockstep
