#pragma once

#include "harness/numerics/grid.hpp"
#include "harness/numerics/numerics.hpp"
#include "reference/graph/graph.hpp"

namespace lockstep {

// The variance that a way of summing adds to one column of attention's result. The last three
// arguments are indexed by the first's keys.
using SumVariance = double (*)(std::span<const size_t> keys, std::span<const double> probabilities,
                               std::span<const double> times_seen, std::span<const double> values);

// When Q is multiplied by the scores' scale, if Q is rounded.
enum class QueryScaling {
  After,
  Before,
  InSameType,  // Q, the scale and their product are each rounded
};

// Where a block of weights is scale * level - offset, a kernel multiplies the offset by the sum of
// that block's inputs. The two parts cancel, so an error in that sum can be far above the usual.
enum class BlockSums { Exact, InF32, InF16, OfUnrounded };

// One way in which a correct engine may round around an op. Replay reproduces what it can of this,
// which is far sharper than allowing for it as noise. The numerics allow these:
// - f16, bf16: Q, K and V to that type, if they were recorded more finely, as under autocast.
// - q8: a product's input to Q8_0, Q8_K, or 8 bits in groups of 32 or 64 with an f32 scale.
// - ggml_kernels: a product's input to suit its weights, and Q to suit the keys. The probabilities
//   in the cache's type, GELU's f16 table and the f16 sum of V count as noise.
struct Rounding {
  Grid input = Grid::Exact;  // of a product's input, or of Q
  QueryScaling query_scaling = QueryScaling::After;
  // Unless they are 0, stretches of this size are rounded in a Hadamard basis.
  size_t key_rotation = 0;  // of Q and K
  size_t value_rotation = 0;
  bool has_cache_ties = false;         // the cache's blocks may fall either way at a tie
  Grid unrounded_cache = Grid::Exact;  // of K and V, if the cache itself keeps them exact
  // By input of the op. Where there is one, it stands in place of the grids above.
  std::array<std::optional<reference::Scheme>, 3> schemes = {};
  std::optional<reference::Scheme> weights = {};
  // These count as noise.
  Precision probabilities = Precision::F32;
  SumVariance value_sum = nullptr;
  bool f16_gelu_table = false;
  double term_roundoff = 0;  // more of it, for each term of a product, score, rotation or scan
  BlockSums block_sums = BlockSums::Exact;

  bool rotates() const { return key_rotation > 0 || value_rotation > 0; }
  bool operator==(const Rounding&) const = default;
};

// One row of a node, on its way through an engine.
struct RowOfNode {
  const reference::Node& node;
  const Numerics& numerics;
  const Timeline& timeline;
  size_t row;
  bool has_finer_inputs;    // they were recorded with more bits than the engine's precision has
  bool is_recorded = true;  // if not, nothing shows which way the engine took
};

// Engines choose kernels by the weights and the size of a step, so a row may have taken any of
// these. The coarsest comes first.
std::vector<Rounding> roundings_of(const RowOfNode& where);

// The engine's numerics, in the precision that the model gives this node if it gives one.
Numerics numerics_at(const reference::Node& node, Numerics numerics);

}  // namespace lockstep
