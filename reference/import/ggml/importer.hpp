#pragma once

#include "model/tensor_store.hpp"
#include "reference/graph/graph.hpp"
#include "reference/import/ggml/listing.hpp"
#include "reference/programs/sketch.hpp"

// Turns ggml's graph for one token into a graph without state. Each of ggml's tensors is then one
// token's row, and what it reads from a cache is the earlier rows of what it writes there.
namespace lockstep::reference::ggml {

// What the entry in hand uses, and the reference does not have.
struct NotKnown : Error {
  using Error::Error;
};

// What an entry has become.
struct Value {
  enum class Kind {
    Rows,     // a node
    Weight,   // a tensor of the model's file
    Input,    // that llama.cpp fills in
    Cache,    // of keys, values or a recurrent state
    Ranking,  // of a node's values; it becomes a choice where its first few are read
    Window,   // a node's row after the earlier ones, for a convolution
    Scores,   // of queries against a cache, on their way to attention
  };

  Kind kind = Kind::Rows;
  size_t index = 0;  // of a node, or else of the entry that is the weight, input or cache

  // Of scores: cap * tanh(scale * q k / cap), and the entry of their softmax once they have one.
  size_t cache = 0;
  size_t kv_heads = 0;
  double scale = 1;
  double cap = 0;
  std::optional<size_t> softmax = {};
};

struct Operand {
  Value value;
  View view;
};

class Importer {
 public:
  Importer(const std::vector<Entry>& listing, const TensorStore& of_model)
      : entries(listing), store_(of_model) {}

  // Throws if the listing is damaged or does not fit the tensors.
  Graph run() &&;

  // The rest is for the rules, which speak of the entry in hand.

  const Entry& entry() const { return entries[values_.size()]; }
  bool has_source(size_t slot) const { return has_source(entry(), slot); }
  static bool has_source(const Entry& of, size_t slot) {
    return slot < of.sources.size() && of.sources[slot];
  }
  Operand source(size_t slot) const { return source(entry(), slot); }
  Operand source(const Entry& of, size_t slot) const;
  static void require(bool fits) {
    if (!fits) throw Error("its op does not fit the shapes of its sources and result");
  }

  // A node that has just these values, in order.
  size_t node_of(const Operand& operand);
  size_t width_of(size_t node) const { return graph_[node].type.row().cols(); }
  // With the first axis as its columns.
  CodedWeight matrix_of(const Operand& weight) const;
  Sketch::Tensor load(Sketch& sketch, const Operand& operand);

  size_t add(Op op, std::vector<size_t> inputs, const Extents& shape,
             Dtype dtype = Dtype::OfEngine);
  size_t add(Sketch sketch, const Sketch::Tensor& result, Dtype dtype = Dtype::OfEngine);
  size_t given(Given::What what);

  const std::vector<Entry>& entries;
  std::map<size_t, Operand> written;  // by cache: the row that each token adds to it

 private:
  Value value_of_leaf() const;
  size_t choice_of(const Operand& ranking);
  void make_site(size_t node, const Entry& of);

  const TensorStore& store_;
  Graph graph_;
  std::vector<Value> values_;                            // by entry
  std::map<std::pair<size_t, size_t>, size_t> choices_;  // by ranking and count
  std::map<size_t, size_t> ranked_by_;                   // by node of scores, the entry
  std::map<Given::What, size_t> given_;
};

// How one of ggml's ops is imported. A rule gives nothing if the entry is for a later rule, and
// throws NotKnown for a form that none can take.
struct Rule {
  std::string_view name;
  std::optional<Value> (*apply)(Importer&);
};

// In the order in which they are tried.
std::span<const Rule> attention_rules();
std::span<const Rule> state_rules();     // of recurrent layers, and copies
std::span<const Rule> weighted_rules();  // of products, look-ups, RoPE and activations
std::span<const Rule> row_rules();       // of ops that become programs

// Of a gated activation, which may have both in one tensor.
std::pair<Operand, Operand> gate_and_up(const Importer& in);

}  // namespace lockstep::reference::ggml
