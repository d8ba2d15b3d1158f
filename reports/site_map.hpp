#pragma once

#include "reports/palette.hpp"
#include "reports/verdict.hpp"

namespace lockstep::reports {

// A line for each site and a column for each layer, with a key to the marks that occur.
std::string render_site_map(const std::vector<SiteResult>& sites, const Palette& palette);

}  // namespace lockstep::reports
