#pragma once

#include "engine/backend.hpp"

namespace lockstep::cuda {

// Empty if this build has the backend, and this machine a device and cuBLAS for it.
const std::string& why_unavailable();
inline bool available() { return why_unavailable().empty(); }

// Whether it is available, with this much free memory.
bool has_room_for(size_t bytes);

constexpr bool computes_in(Precision precision) {
  return precision != Precision::F64 && precision != Precision::Q8;
}

// Throws, saying why, unless available().
std::unique_ptr<engine::Backend> make_backend(const engine::BackendOptions& options);

}  // namespace lockstep::cuda
