#include "cuda/backend.hpp"
#include "engine/model/error.hpp"

namespace lockstep::cuda {

const std::string& why_unavailable() {
  static const std::string reason = "this program was built without CUDA";
  return reason;
}

bool has_room_for(size_t /*bytes*/) { return false; }

std::unique_ptr<engine::Backend> make_backend(const engine::BackendOptions& /*options*/) {
  throw Error("the cuda backend is not available: {}", why_unavailable());
}

}  // namespace lockstep::cuda
