#define LOCKSTEP_ISA neon_dotprod
#define LOCKSTEP_BYTE_PRODUCTS

// It is defined if every CPU that the build is for has the instruction, as on Apple's.
#ifdef __ARM_FEATURE_DOTPROD
#define LOCKSTEP_SIMD inline
#else
#include <sys/auxv.h>
#define LOCKSTEP_SIMD __attribute__((target("arch=armv8.2-a+dotprod"))) inline
#endif

#include "engine/avx/isa_neon.hpp"

namespace lockstep::avx::neon_dotprod {

bool supported() {
#ifdef __ARM_FEATURE_DOTPROD
  return true;
#else
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#endif
}

// Adds to each lane the products of its four pairs of bytes. Those of `a` are from 0 to 127.
LOCKSTEP_SIMD Ints add_byte_products(Ints sums, Ints a, Ints b) {
  return vdotq_s32(sums, bytes_of(a), bytes_of(b));
}

}  // namespace lockstep::avx::neon_dotprod

#include "engine/avx/kernels/integer_products.hpp"

namespace lockstep::avx {

namespace neon {
const Kernels& kernels();
}

namespace neon_dotprod {

const Kernels& kernels() {
  static const Kernels table =
      with_integer_kernels(neon::kernels(), "neon-dotprod", supported, integer_kernels);
  return table;
}

}  // namespace neon_dotprod
}  // namespace lockstep::avx
