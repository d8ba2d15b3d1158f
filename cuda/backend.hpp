#pragma once

#include "engine/backend.hpp"

namespace lockstep::cuda {

// Whether this build has the backend and this machine a device for it.
bool available();

// Throws, saying why, unless available().
std::unique_ptr<engine::Backend> make_backend(const engine::BackendOptions& options);

}  // namespace lockstep::cuda
