#include "base/error.hpp"
#include "cuda/backend.hpp"

namespace lockstep::cuda {

const std::string& why_unavailable() {
  static const std::string reason = "this program was built without CUDA";
  return reason;
}

bool sees_a_gpu() { return false; }
size_t free_memory() { return 0; }
bool has_fast_f64() { return false; }
std::string why_not_in(Precision /*precision*/) { return why_unavailable(); }

std::unique_ptr<engine::Backend> make_backend(const engine::BackendOptions& /*options*/) {
  throw Error("the cuda backend is not available: {}; --backend avx runs on the CPU",
              why_unavailable());
}

}  // namespace lockstep::cuda
