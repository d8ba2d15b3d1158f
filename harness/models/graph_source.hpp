#pragma once

#include "model/tokenizer/spec.hpp"
#include "reference/graph/graph.hpp"

namespace lockstep {

using reference::GraphOrigin;

// A model's files together with a graph that was not written here.
class GraphSource {
 public:
  struct Sizes {
    size_t layers = 0;
    size_t vocab = 0;
    size_t context = 0;  // 0 when the model declares none
  };

  virtual ~GraphSource() = default;

  // It serves sequences of `tokens`.
  virtual const reference::Graph& graph(size_t tokens) const = 0;
  virtual Sizes sizes() const = 0;
  virtual GraphOrigin origin() const = 0;
  // As JSON: those that may change the arithmetic.
  virtual const std::string& settings() const = 0;
  virtual const TensorStore& store() const = 0;
  virtual TokenizerSpec read_tokenizer() const = 0;
  virtual std::string weights_id() const = 0;
};

}  // namespace lockstep
