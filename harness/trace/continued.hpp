#pragma once

#include "harness/trace/trace.hpp"

namespace lockstep {

// One run from the traces of two nodes, of which the second took over the first one's cache. Scores
// and probabilities are left out.
std::unique_ptr<Trace> one_after_the_other(std::unique_ptr<Trace> first,
                                           std::unique_ptr<Trace> second);

}  // namespace lockstep
