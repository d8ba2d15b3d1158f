#pragma once

#include <filesystem>
#include <set>

#include "model/tensor_store.hpp"
#include "reference/graph/graph.hpp"

namespace lockstep::reference {

// A LoRA adapter, as PEFT saves it.
class Adapter {
 public:
  // Throws on any other kind of adapter.
  explicit Adapter(const std::filesystem::path& folder);

  // For each row of a matrix, the row that it is in transformers.
  using RowOrder = std::function<size_t(size_t)>;

  // `weight` is [out, in], or a table, and its makeup names its tensor. It comes back as it is if
  // the adapter leaves it alone.
  CodedWeight applied_to(const CodedWeight& weight, const RowOrder& order = {}) const;
  // Calls that for all the matrices of an imported graph, and then the next.
  void apply_to(Graph& graph) const;
  // Throws if some of its tensors have not been used so far.
  void require_all_applied() const;

  bool stores_inputs_first() const { return stores_inputs_first_; }
  const TensorStore& store() const { return store_; }
  const std::string& settings() const { return settings_; }

 private:
  // Empty if there is none. Modules are found with or without the prefix of the model's body.
  CodedWeight tensor_of(const std::string& module, std::string_view part) const;
  double scale_of(const std::string& module, size_t rank) const;
  CodedWeight adapted(const CodedWeight& whole, const std::string& module,
                      const RowOrder& order) const;

  std::string subject_;  // of its errors
  std::string settings_;
  std::vector<std::pair<std::string, double>> alphas_;  // by pattern, in the order of the file
  bool stores_inputs_first_ = false;
  TensorStore store_;
  std::map<std::string, std::string>
      names_;  // of the stored tensors, by the model's names for them
  mutable std::set<std::string> applied_;
};

}  // namespace lockstep::reference
