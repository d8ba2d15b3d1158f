#pragma once

#include <optional>
#include <string>

#include "engine/model/model.hpp"

// Stored traces hold these ids, so for a given model they must never change.
namespace lockstep {

// Shapes and arithmetic settings, as JSON.
std::string describe_architecture(const ModelConfig& config);
std::string architecture_id(const ModelConfig& config);

// Of the weights' values, whatever their type, row order or file format. A large matrix is sampled.
std::string weights_id(const Model& model);

// A whole-number setting of a description, which may be empty.
std::optional<size_t> setting_of(const std::string& architecture, const std::string& key);

// Names the first setting in which two descriptions differ: "layers 5 against 30".
std::string first_difference(const std::string& architecture, const std::string& other);

}  // namespace lockstep
