#pragma once

#include "harness/replay/replay.hpp"

namespace lockstep {

// Recomputes each suspect op of a replay under the changes that it could have, and gives a cause to
// each finding, or to a row of large RMS, that exactly one fault explains. A wrong name is worse
// than none. It changes no site's status.
void name_causes(const ReplayPlan& plan, std::vector<SiteJudgement>& judgements);

// The one step in which an explanation turns a pass into a failure. A row whose values all pass but
// whose RMS is too large may be chance; once a fault has been proved to cause it, it is not.
void fail_explained_rows(const ReplayPlan& plan, std::vector<SiteJudgement>& judgements);

}  // namespace lockstep
