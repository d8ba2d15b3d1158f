#pragma once

#include <filesystem>
#include <optional>

#include "reference/import/description.hpp"

namespace lockstep {

// A Hugging Face folder whose graph comes from a description: a stored one, or else one that
// transformers gives when it is first needed.
class DescribedFolder {
 public:
  DescribedFolder(std::filesystem::path folder, std::optional<std::filesystem::path> stored_graph,
                  bool trusts_remote_code);

  // Both serve sequences of `tokens`.
  const reference::Description& description(size_t tokens) const;
  const reference::Graph& graph(size_t tokens) const;

  // As JSON: those of config.json that may change the arithmetic.
  const std::string& settings() const { return settings_; }
  std::string weights_id() const;
  size_t weight_count() const;

 private:
  void load(size_t tokens) const;

  std::filesystem::path folder_;
  std::optional<std::filesystem::path> stored_graph_;
  bool trusts_remote_code_;
  std::string settings_;
  TensorStore store_;
  mutable std::optional<reference::Description> description_;
  mutable reference::Graph graph_;
};

}  // namespace lockstep
