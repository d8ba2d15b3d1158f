#pragma once

#include "harness/models/graph_source.hpp"
#include "model/gguf_file.hpp"

namespace lockstep {

// lockstep-llama writes ggml's graph into its dump under this name.
inline constexpr const char* ggml_graph_file = "ggml-graph.json";

// A GGUF file of any architecture, with the graph that llama.cpp ran for it.
class ListedGguf final : public GraphSource {
 public:
  ListedGguf(const std::filesystem::path& model, const std::filesystem::path& listing);

  const reference::Graph& graph(size_t tokens) const override;
  Sizes sizes() const override;
  GraphOrigin origin() const override { return {"llama.cpp", id_}; }
  const std::string& settings() const override { return settings_; }
  const TensorStore& store() const override { return store_; }
  TokenizerSpec read_tokenizer() const override;
  std::string weights_id() const override;

 private:
  TensorStore store_;
  GgufMetadata metadata_;
  std::string architecture_;
  std::string settings_;
  std::filesystem::path listing_;
  std::string id_;
  size_t length_ = 0;  // of the run whose masks it has
  reference::Graph graph_;
};

}  // namespace lockstep
