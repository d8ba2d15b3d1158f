#pragma once

#include "harness/matching/walk.hpp"

namespace lockstep::matching {

// A name means the same in every layer. These are the pairs that follow from that and from the
// pairs that agree, and that contradict none of those.
Pairs pairs_by_name(const Probe& probe, const Pairs& found);

}  // namespace lockstep::matching
