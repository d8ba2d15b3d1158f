#pragma once

#include "harness/support/grid.hpp"
#include "harness/trace/numerics.hpp"
#include "reference/graph.hpp"

namespace lockstep {

// One way in which a correct engine may round around an op. Replay reproduces what it can of this,
// which is far sharper than allowing for it as noise.
struct Rounding {
  Grid input = Grid::Exact;            // of a product's input, or of Q
  bool scales_query_first = false;     // Q is rounded with the scores' scale in it
  bool rotates = false;                // Q, K and V are rounded in a Hadamard basis
  bool has_cache_ties = false;         // the cache's blocks may fall either way at a tie
  Grid unrounded_cache = Grid::Exact;  // of K and V, if the cache itself keeps them exact
  // These count as noise.
  Precision probabilities = Precision::F32;
  bool f16_value_sum = false;
  bool f16_activation_table = false;

  bool operator==(const Rounding&) const = default;
};

// Engines choose kernels by the weights and the size of a step, so a row may have taken any of
// these. The coarsest comes first.
std::vector<Rounding> roundings_of(const reference::Node& node, const Numerics& numerics,
                                   const Timeline& timeline, size_t row);

}  // namespace lockstep
