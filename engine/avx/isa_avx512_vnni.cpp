#define LOCKSTEP_ISA avx512_vnni
#define LOCKSTEP_BYTE_PRODUCTS
#define LOCKSTEP_UNSIGNED_BYTE_PRODUCTS
#define LOCKSTEP_SIMD __attribute__((target("avx512f,avx512bw,avx512vnni,avx2,fma,f16c"))) inline

#include "engine/avx/isa_avx512.hpp"

namespace lockstep::avx::avx512_vnni {

// Adds to each lane the products of its four unsigned and four signed bytes.
LOCKSTEP_SIMD Ints add_byte_products(Ints sums, Ints a, Ints b) {
  return reinterpret_cast<Ints>(_mm512_dpbusd_epi32(raw(sums), raw(a), raw(b)));
}

}  // namespace lockstep::avx::avx512_vnni

#include "engine/avx/kernels/integer_products.hpp"

namespace lockstep::avx {

namespace avx512 {
const Kernels& kernels();
}

namespace avx512_vnni {

bool supported() {
  return avx512::kernels().supported() && __builtin_cpu_supports("avx512vnni") != 0;
}

const Kernels& kernels() {
  static const Kernels table =
      with_integer_kernels(avx512::kernels(), "avx512-vnni", supported, integer_kernels);
  return table;
}

}  // namespace avx512_vnni
}  // namespace lockstep::avx
