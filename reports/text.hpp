#pragma once

#include "reports/verdict.hpp"

namespace lockstep::reports {

// For a terminal: the summary alone.
std::string render_summary(const Verdict& verdict, bool colour);

// All of it: the conclusions, a map of the sites, the drift, then what was and was not judged.
std::string render_text(const Verdict& verdict, bool colour);

}  // namespace lockstep::reports
