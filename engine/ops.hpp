#pragma once

#include <span>
#include <variant>

#include "model/config.hpp"
#include "model/weight.hpp"

// The primitives that a backend implements. They carry everything a kernel needs, so that a backend
// knows nothing of models, and a fault can be planted by changing an op on its way.
namespace lockstep::engine {

// A row-major matrix in the backend's memory. Spans, in contrast, are always in host memory.
struct Rows {
  float* data = nullptr;
  size_t count = 0;
  size_t width = 0;

  size_t size() const { return count * width; }
  float* row(size_t index) const { return data + index * width; }
  Rows slice(size_t first, size_t rows) const { return {row(first), rows, width}; }
};

// Consecutive positions of one sequence's keys or values, in the backend's memory.
struct CachePage {
  WeightType type = WeightType::F32;
  std::byte* data = nullptr;
  size_t width = 0;  // kv_heads * head_dim
  size_t first = 0;  // the position in slot 0
  size_t slots = 0;

  size_t end() const { return first + slots; }
  size_t row_bytes() const { return bytes_for(type, width); }
  std::byte* slot(size_t position) const { return data + (position - first) * row_bytes(); }
};

// The positions [begin, end) that one row attends to.
struct KeyRange {
  size_t begin = 0;
  size_t end = 0;
};

struct Embed {
  Weight table;
  std::span<const Token> tokens;
  float scale;
  Rows out;
};

// Normalises each stretch of gain.cols values: a row, or a head.
struct RmsNorm {
  Rows in;
  Weight gain;
  float eps;
  Rows out;
  float gain_offset = 0;
};

struct Linear {
  Rows in;
  Weight weight;
  Rows out;
  Weight bias = {};
  float cap = 0;  // unless it is 0, y becomes cap * tanh(y / cap)
};

struct Rope {
  Rows in;
  std::span<const int32_t> positions;
  std::span<const double> frequencies;  // one for each rotated pair
  size_t head_dim;
  QkOrder pairing;
  Rows out;
  float magnitude = 1;
};

// Writes row r, in the page's type, (slot + r) * stride bytes into the page.
struct Store {
  Rows in;
  CachePage page;
  size_t slot;
  size_t stride;

  // If so, they must be written in order.
  bool rows_overlap() const { return stride < page.row_bytes(); }
};

// Copies a page into one of another type.
struct Convert {
  CachePage from;
  CachePage to;
};

// Sets every bit, which reads as NaN in every type of cache.
struct Poison {
  std::byte* data;
  size_t bytes;
};

// For rows of one sequence.
struct Attention {
  Rows queries;                     // rows x (heads * head_dim)
  std::span<const CachePage> keys;  // from position 0 on, like values
  std::span<const CachePage> values;
  size_t head_dim;
  std::span<const size_t> kv_head_of;  // by query head
  std::span<const KeyRange> visible;   // by row
  float scale;
  float cap = 0;  // on the scores, as in Linear
  Rows out;
  Rows scores;  // rows x (heads * slots in use), like probs; both empty unless they are recorded
  Rows probs;
};

struct Add {
  Rows a;
  Rows b;
  Rows out;
};

struct GatedActivation {
  Rows gate;
  Rows up;
  Activation kind;
  Rows out;
};

using Op = std::variant<Embed, RmsNorm, Linear, Rope, Store, Convert, Poison, Attention, Add,
                        GatedActivation>;

}  // namespace lockstep::engine
