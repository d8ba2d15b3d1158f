#pragma once

#include "reports/verdict.hpp"

namespace lockstep::reports {

// A test case for each case of a gate or each invariant, or else one for the whole verdict.
std::string render_junit(const Verdict& verdict);

}  // namespace lockstep::reports
