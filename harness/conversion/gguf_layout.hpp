#pragma once

#include "model/gguf_file.hpp"
#include "reference/import/description.hpp"

namespace lockstep {

// In which order llama.cpp needs the rows of Q and K.
enum class RowOrder {
  AsInSource,
  Interleaved,  // each head's halves are
  Regrouped,    // from head by head to all of Q, then K, then V
  AsQ,          // without RoPE either order will do, if both have it
  Unknown,
};

// What llama.cpp's converter must do to a described model's weights, beside renaming them.
struct GgufLayout {
  GgufLayout(const reference::Description& source, const GgufMetadata& metadata);
  GgufLayout(std::string name, RowOrder needed) : architecture(std::move(name)), order(needed) {}

  // With the 1 in a gain, Mamba's A in place of its logarithm, and so on.
  reference::CodedWeight as_in_gguf(const reference::NamedWeight& weight) const;

  std::string architecture;
  RowOrder order = RowOrder::Unknown;
  size_t head_dim = 0;

 private:
  reference::CodedWeight with_value_heads_tiled(const reference::NamedWeight& weight) const;

  // Of a gated delta net.
  size_t key_heads_ = 0;
  size_t value_heads_ = 0;
  size_t value_dim_ = 0;
};

size_t head_dim_of(const reference::Description& source);

}  // namespace lockstep
