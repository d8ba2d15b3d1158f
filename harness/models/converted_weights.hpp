#pragma once

#include "model/tensor_store.hpp"
#include "reference/graph/graph.hpp"

namespace lockstep {

// Gives a source model's graph the matrices of a GGUF file that was made from it, wherever each row
// is there within the rounding of its type. An engine that ran that file is then judged as sharply
// as if nothing were quantised. Returns the nodes that keep the source's matrix for want of one.
std::vector<size_t> take_converted_weights(reference::Graph& graph, const TensorStore& conversion);

}  // namespace lockstep
