#include "cuda/backend.hpp"
#include "engine/model/error.hpp"

namespace lockstep::cuda {

bool available() { return false; }

std::unique_ptr<engine::Backend> make_backend(const engine::BackendOptions& /*options*/) {
  throw Error("the cuda backend is not part of this build; use --backend avx");
}

}  // namespace lockstep::cuda
