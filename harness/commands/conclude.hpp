#pragma once

#include "harness/compare/pairing.hpp"
#include "harness/findings/ledger.hpp"
#include "harness/findings/tally.hpp"
#include "harness/models/any_model.hpp"

namespace lockstep {

// "the avx backend (avx2, 4 threads)"
std::string describe_backend(const Trace& trace);

// A verdict that describes the trace and has judged nothing yet. `model` may be null.
reports::Verdict start_verdict(const Trace& trace, const AnyModel* model);

// A wrong position is the whole verdict: after it, which keys a row should see would be a guess.
bool diverges_at_positions(reports::Verdict& verdict, const Trace& trace, const AnyModel* model);

// With its cause: the first id that was chosen wrongly, or that the engine did not go on from.
std::optional<reports::Finding> wrong_choice(reports::Verdict& verdict, Ledger& ledger,
                                             const Trace& trace, size_t vocab);

// Orders the findings and sets the outcome. A difference in the tokens comes after whatever
// diverges in the rows before it. Throws if nothing at all was judged.
void conclude(reports::Verdict& verdict, const AnyModel* model,
              const std::vector<SiteJudgement>& sites,
              const std::optional<reports::Finding>& token_difference);

}  // namespace lockstep
