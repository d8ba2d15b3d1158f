#pragma once

#include <set>

#include "engine/backend.hpp"
#include "model/model.hpp"

namespace lockstep {

// A backend in which the reference computes `sites`, from the inputs that `inner` gave them. It
// serves one sequence.
std::unique_ptr<engine::Backend> with_reference_at(std::unique_ptr<engine::Backend> inner,
                                                   const std::set<Site>& sites, const Model& model,
                                                   const engine::BackendOptions& options);

}  // namespace lockstep
