#pragma once

#include "engine/observer.hpp"
#include "engine/workspace.hpp"
#include "model/model.hpp"

namespace lockstep::engine {

// Runs `tokens` in the sequences and at the positions that the workspace holds, for which its cache
// has room, and leaves each sequence's last logits there. `observer` may be null.
void forward(const Model& model, Backend& backend, Workspace& workspace,
             std::span<const Token> tokens, Observer* observer);

}  // namespace lockstep::engine
