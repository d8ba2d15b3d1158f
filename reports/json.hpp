#pragma once

#include "reports/verdict.hpp"

namespace lockstep::reports {

// Schema 1, as described in docs/verdict.md.
std::string render_json(const Verdict& verdict);

}  // namespace lockstep::reports
