#pragma once

#include "harness/judge/span.hpp"
#include "reference/graph.hpp"

namespace lockstep {

// A cache's blocks follow the Q/K order of the engine that filled it, which replay may not share.
struct KeyLayout {
  size_t head_dim = 0;
  QkOrder cached = QkOrder::Halves;
  QkOrder replayed = QkOrder::Halves;
};

// Replays scores or attention with the keys and values that the cache gave back. Reproducing its
// rounding keeps replay as sharp with a 4-bit cache as with an exact one.
Replayed replay_through_cache(const reference::Node& node, reference::Call call,
                              std::vector<const SpanValues*> inputs, const Numerics& numerics,
                              const KeyLayout& keys);

}  // namespace lockstep
