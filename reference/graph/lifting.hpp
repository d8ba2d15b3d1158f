#pragma once

#include "reference/graph/graph.hpp"

// An imported graph spells a norm, RoPE or a gated activation out as programs, in whatever way its
// author chose. Lifting finds the one op that such a node amounts to: it reads the op's settings
// from the programs' answers to a few inputs, and then checks on random input that the two agree.
namespace lockstep::reference {

// One input of such an op: some columns of a node, or the same values in every row.
struct FusedInput {
  std::optional<size_t> node;
  std::vector<size_t> columns = {};  // empty for all
  std::vector<double> constant = {};

  Matrix values(RowRange rows, const std::function<Matrix(size_t node, RowRange)>& read) const;
};

struct Fused {
  Op op;
  // An activation that is yet to be multiplied has ones in place of `up`, and `up` as a third.
  std::vector<FusedInput> inputs;
  // Of the op's result, if the node has only some: a table of cosines is part of a turned (1, 0).
  std::vector<size_t> columns = {};
};

using Lifted = std::map<size_t, Fused>;  // by node

Lifted lift(const Graph& graph);

// All of them, if the list is empty.
Matrix pick_columns(Matrix values, std::span<const size_t> columns);

}  // namespace lockstep::reference
