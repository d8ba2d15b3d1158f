#pragma once

#include "reports/verdict.hpp"

namespace lockstep::reports {

// The verdict that one process would have given, from those of `check --shard`. It is an error
// unless the files hold each shard of one job once.
Verdict merge_shards(std::vector<GateCase> files);

}  // namespace lockstep::reports
