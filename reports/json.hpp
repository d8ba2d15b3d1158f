#pragma once

#include <array>

#include "reports/verdict.hpp"

namespace lockstep::reports {

inline constexpr std::array outcome_names = {"pass", "diverged", "error"};
inline constexpr std::array status_names = {"agrees",   "diverges", "inherits",
                                            "unjudged", "missing",  "omitted"};

// Schema 1, as in docs/verdict.schema.json.
std::string render_json(const Verdict& verdict);
// On one line, and with the details of every site.
std::string render_compact_json(const Verdict& verdict);
// The text of docs/verdict.schema.json.
std::string render_verdict_schema();

// Throws if the text is not a verdict.
Verdict parse_json(const std::string& text);

}  // namespace lockstep::reports
