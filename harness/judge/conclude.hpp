#pragma once

#include "base/error.hpp"
#include "harness/findings/tally.hpp"
#include "harness/trace/trace.hpp"

namespace lockstep {

struct NothingJudged : Error {
  using Error::Error;
};

// "the avx backend (avx2, 4 threads)"
std::string describe_backend(const Trace& trace);

// A verdict that describes the trace and has judged nothing yet.
reports::Verdict start_verdict(const Trace& trace);

// Orders the findings and sets the outcome. A difference in the tokens comes after whatever
// diverges in the rows before it. Throws if nothing at all was judged.
void conclude(reports::Verdict& verdict, const Trace& trace,
              const std::vector<SiteJudgement>& sites,
              const std::optional<reports::Finding>& token_difference);

}  // namespace lockstep
