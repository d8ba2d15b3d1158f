#pragma once

#include <set>

#include "harness/capture/llama_cpp/graph_listing.hpp"
#include "harness/capture/llama_cpp/recorder.hpp"

namespace lockstep {

// Lists the graph of a call, and takes nothing.
class GraphLister final : public Recorder {
 public:
  GraphLister() : Recorder(nullptr) {}

  bool wants(const ggml_tensor& node) override {
    listing.add(node);
    return false;
  }

  GraphListing listing;
};

// Records the nodes that have sites in the graph for one token, whatever the architecture.
class GraphRecorder final : public Recorder {
 public:
  GraphRecorder(const char* folder, GraphListing of_one_token);

  void start_step(std::span<const int32_t> tokens) override;
  bool wants(const ggml_tensor& tensor) override;
  void take(const ggml_tensor& tensor) override;

  // The graph file, with what its inputs have held.
  nlohmann::json graph() const;
  const std::vector<std::string>& tensors() const { return tensors_; }

 private:
  void note_input(size_t leaf, const ggml_tensor& input);
  void write_site(const GraphListing::Node& node, std::span<const float> values);

  GraphListing listing_;
  std::map<GraphListing::Identity, size_t> by_identity_;
  std::vector<std::string> tensors_;             // in the order in which they are computed
  std::map<size_t, std::vector<float>> inputs_;  // by leaf, a number for each position
  std::vector<int32_t> tokens_;

  GraphListing of_step_;
  size_t wanted_ = 0;  // the node that is being computed
  std::set<size_t> taken_in_step_;
  const ggml_tensor* choice_ = nullptr;  // of experts, which is still to be written
  size_t ranking_ = 0;                   // its node
};

}  // namespace lockstep
