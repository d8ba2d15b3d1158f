#pragma once

#include "reports/verdict.hpp"

namespace lockstep::reports {

// A gate diverges if any case does. Otherwise it passes only if no case fails and one was judged.
Verdict sum_up(Gate gate);

// Verdicts, each under the name of its file, as one. A shard that is missing or given twice is a
// case in error.
Verdict merge(std::vector<GateCase> files);

}  // namespace lockstep::reports
