#pragma once

#include <ggml.h>

#include <array>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

namespace lockstep {

// ggml's graph for one call, without its views and its copies between devices.
class GraphListing {
 public:
  using Extents = std::array<int64_t, GGML_MAX_DIMS>;
  // The same node has the same in calls of any size, and however a backend reorders the graph.
  using Identity = std::pair<size_t, size_t>;

  struct Source {
    size_t node = 0;
    size_t offset = 0;  // in values, as are the strides
    Extents shape = {};
    Extents strides = {};
  };

  struct Node {
    ggml_op op = GGML_OP_NONE;
    std::string kind;  // the op's name, or a unary or gated function's
    std::string name;
    Extents shape = {};
    std::vector<int32_t> settings = {};
    std::vector<std::optional<Source>> sources = {};
    Identity identity = {};
    std::string holds = {};  // of a leaf: weights, cache, or what an input is
    std::vector<float> by_position = {};
    std::optional<int> layer = {};
    std::string site = {};
  };

  // Takes the tensors in the order of their computing. Gives nothing for a view.
  std::optional<size_t> add(const ggml_tensor& tensor);
  nlohmann::json to_json() const;

  std::vector<Node> nodes;

 private:
  Source source_of(const ggml_tensor& tensor);
  Source root_of(const ggml_tensor& tensor);

  std::map<const ggml_tensor*, Source> roots_;
  std::vector<const ggml_tensor*> seen_;
  std::map<size_t, size_t> repeats_;  // by hash
};

}  // namespace lockstep
