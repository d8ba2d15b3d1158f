#pragma once

#include "reports/verdict.hpp"

namespace lockstep::reports {

extern const std::string_view page_style;
extern const std::string_view page_script;

// One page that needs no other file and no network.
std::string render_html(const Verdict& verdict);

}  // namespace lockstep::reports
