#pragma once

#include "reports/verdict.hpp"

namespace lockstep::reports {

// Leaves out all but the groups with the largest share of wrong rows, and then the worst ratio.
void keep_worst(Breakdown& breakdown, size_t most);

// Unless it has just one group, which would only repeat the site's own result.
void add_breakdown(SiteDetail& detail, Breakdown breakdown);

}  // namespace lockstep::reports
