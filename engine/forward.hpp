#pragma once

#include "engine/model/model.hpp"
#include "engine/observer.hpp"
#include "engine/workspace.hpp"

namespace lockstep::engine {

// Runs `tokens` at the positions from `first_position` on, and returns the last row's logits.
// The caller has checked that they fit the workspace. `observer` may be null.
std::span<const float> forward(const Model& model, Backend& backend, Workspace& workspace,
                               std::span<const Token> tokens, size_t first_position,
                               Observer* observer);

}  // namespace lockstep::engine
