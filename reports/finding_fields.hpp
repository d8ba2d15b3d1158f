#pragma once

#include "reports/json_encoding.hpp"
#include "reports/verdict.hpp"

// The JSON of a finding, with its cause and its pattern.
namespace lockstep::reports::encoding {

Encoding id_or_null(std::optional<Cause>& cause);
// The schema defines it once, as "#/$defs/finding".
Encoding fields_of(Finding& finding);

}  // namespace lockstep::reports::encoding
