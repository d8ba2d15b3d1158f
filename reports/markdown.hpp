#pragma once

#include "reports/verdict.hpp"

namespace lockstep::reports {

// GitHub's flavour, short enough for a job summary.
std::string render_markdown(const Verdict& verdict);

}  // namespace lockstep::reports
