#pragma once

#include "reports/json_encoding.hpp"
#include "reports/verdict.hpp"

// The one list of a verdict's JSON fields. The writer, the reader and the schema all follow it.
namespace lockstep::reports::encoding {

Encoding fields_of(Verdict& verdict);

}  // namespace lockstep::reports::encoding
