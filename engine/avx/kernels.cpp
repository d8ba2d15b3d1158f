#include "engine/avx/kernels.hpp"

#include "base/error.hpp"

namespace lockstep::avx {

namespace avx512_vnni {
const Kernels& kernels();
}
namespace avx512 {
const Kernels& kernels();
}
namespace avx2 {
const Kernels& kernels();
}
namespace neon_dotprod {
const Kernels& kernels();
}
namespace neon {
const Kernels& kernels();
}
namespace portable {
const Kernels& kernels();
}

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> all = {
#ifdef __x86_64__
      &avx512_vnni::kernels(),  &avx512::kernels(), &avx2::kernels(),
#endif
#ifdef __aarch64__
      &neon_dotprod::kernels(), &neon::kernels(),
#endif
      &portable::kernels()};
  std::erase_if(all, [](const Kernels* kernels) { return !kernels->supported(); });
  return all;
}

const Kernels& choose_kernels(std::string_view name) {
  std::vector<std::string_view> names;
  for (const Kernels* kernels : supported_kernels()) {
    if (name == "auto" || name == kernels->name) return *kernels;
    names.push_back(kernels->name);
  }
  throw Error("instruction set '{}' is not available on this CPU (available: {})", name,
              fmt::join(names, ", "));
}

}  // namespace lockstep::avx
