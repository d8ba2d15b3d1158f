#pragma once

#include <memory>
#include <string>

#include "reference/formats/checkpoint.hpp"

namespace lockstep::reference {

inline constexpr size_t graph_format_version = 1;

// By its name in transformers' model. A matrix is [out, in], and a stack of them has their rows end
// to end.
struct NamedWeight {
  std::string name;
  CodedWeight values;
  CodedWeight stored;     // its first tensor, which shows how finely the values are held
  bool adds_one = false;  // it is a norm's gain, less 1
};

// A graph file, which docs/formats.md describes. It names a checkpoint's tensors but holds none.
class Description {
 public:
  // Throws unless the text is a graph file of a known version.
  explicit Description(std::string_view text);

  // Throws if the graph is damaged or does not fit the tensors, which must outlive it.
  Graph graph_over(const Checkpoint& checkpoint, size_t tokens) const;
  // A scan costs its graph's whole length, so the file may hold shorter graphs too. This is the
  // length of the shortest that serves so many tokens.
  size_t length_for(size_t tokens) const;
  // Those that the graph reads, in the model's order.
  std::vector<NamedWeight> parameters_over(const Checkpoint& checkpoint) const;
  // Whether the two have the same ops with the same constants.
  bool computes_as(const Description& other) const;
  // Of the nodes between a router's product and its experts'. Nothing if there is no router.
  std::optional<bool> routes_by_sigmoid() const;

  std::string model_type;
  std::string config;    // the text of the config.json that it was made from
  std::string settings;  // the same as transformers reads it, with its defaults
  std::string doubt;     // what it takes on trust
  std::string maker;     // a library and its version
  // Checksums of the folder's own code, by file, if it was made from that. None if it does not say.
  std::optional<std::map<std::string, std::string>> code;
  size_t layers = 0;
  size_t vocab = 0;
  size_t context = 0;  // 0 when the model declares none
  size_t length = 0;   // of the longest sequence that it serves
  size_t nodes = 0;
  std::vector<std::string> unknown_ops;

 private:
  struct Content;
  std::shared_ptr<const Content> content_;
};

}  // namespace lockstep::reference
