#pragma once

#include "reports/verdict.hpp"

namespace lockstep::reports {

// A gate diverges if any case does. Otherwise it passes only if no case fails and one was judged.
// A shard may skip all of its cases if `others_judge` some.
Verdict sum_up(Gate gate, bool others_judge = false);

// Verdicts, each under the name of its file, as one. A shard that is missing or given twice is a
// case in error.
Verdict merge(std::vector<GateCase> files);

}  // namespace lockstep::reports
