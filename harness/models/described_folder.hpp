#pragma once

#include <filesystem>
#include <optional>

#include "harness/models/graph_source.hpp"
#include "reference/formats/adapter.hpp"
#include "reference/import/description.hpp"

namespace lockstep {

// A Hugging Face folder whose graph comes from a description: a stored one, or else one that
// transformers gives when it is first needed.
class DescribedFolder final : public GraphSource {
 public:
  DescribedFolder(std::filesystem::path folder, std::optional<std::filesystem::path> stored_graph,
                  bool trusts_remote_code, const reference::Adapter* adapter);

  const reference::Graph& graph(size_t tokens) const override;
  Sizes sizes() const override;
  GraphOrigin origin() const override;
  const std::string& settings() const override { return settings_; }
  const TensorStore& store() const override { return store_; }
  TokenizerSpec read_tokenizer() const override;
  std::string weights_id() const override;

 private:
  // It serves sequences of `tokens`.
  const reference::Description& description(size_t tokens) const;
  void load(size_t tokens) const;
  const reference::Graph& graph_of(const reference::Description& description, size_t tokens) const;
  std::string source_in_words() const;

  std::filesystem::path folder_;
  std::optional<std::filesystem::path> stored_graph_;
  bool trusts_remote_code_;
  std::string settings_;
  TensorStore store_;
  reference::Checkpoint checkpoint_;
  const reference::Adapter* adapter_;
  mutable std::optional<reference::Description> description_;
  mutable std::map<size_t, reference::Graph> graphs_;  // by their length
  mutable std::string id_;
};

}  // namespace lockstep
