#pragma once

#include <optional>
#include <string>

#include "model/model.hpp"
#include "reference/codecs/coded_weight.hpp"

// Stored traces hold these ids, so for a given model they must never change.
namespace lockstep {

// Shapes and arithmetic settings, as JSON.
std::string describe_architecture(const ModelConfig& config);
std::string architecture_id(const ModelConfig& config);

// A row of a tensor as the model means it: in Hugging Face's Q/K order, with any gain offset added.
std::vector<double> canonical_row(const reference::CodedWeight& weight, const TensorSpec& spec,
                                  const ModelConfig& config, QkOrder order, size_t row);

// Of the weights' values, whatever their type, row order or file format. A large matrix is sampled.
std::string weights_id(const ModelFiles& files,
                       const std::function<reference::CodedWeight(const TensorSpec&)>& weight_of);

// A whole-number setting of a description, which may be empty.
std::optional<size_t> setting_of(const std::string& architecture, const std::string& key);

// 0 for a layer without a window.
size_t window_in(const std::string& architecture, int layer);

struct SettingDifference {
  std::string name;
  std::string value;
  std::string other;
};

std::vector<SettingDifference> differing_settings(const std::string& architecture,
                                                  const std::string& other);

// "layers 5 against 30"
std::string first_difference(const std::string& architecture, const std::string& other);

}  // namespace lockstep
