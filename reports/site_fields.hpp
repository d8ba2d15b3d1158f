#pragma once

#include "reports/json_encoding.hpp"
#include "reports/verdict.hpp"

// The JSON of a site: its place, its result, and what the HTML report draws for it.
namespace lockstep::reports::encoding {

Encoding layer_of(Place& place);
Encoding site_of(Place& place);
Encoding path_of(Place& place);

Encoding fields_of(SiteResult& site);
Encoding fields_of(TokenLabel& label);

}  // namespace lockstep::reports::encoding
