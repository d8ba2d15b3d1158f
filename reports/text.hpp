#pragma once

#include "reports/verdict.hpp"

namespace lockstep::reports {

// For a terminal: the verdict, a map of the sites, the drift, then what was and was not judged.
// It leaves out the message of an error, which belongs on standard error.
std::string render_text(const Verdict& verdict, bool colour);

}  // namespace lockstep::reports
