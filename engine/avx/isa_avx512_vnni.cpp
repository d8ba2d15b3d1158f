#define LOCKSTEP_ISA avx512_vnni
#define LOCKSTEP_VNNI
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

// Only the integer products differ.
const Kernels& kernels() {
  static const Kernels table = [] {
    Kernels all = avx512::kernels();
    all.name = "avx512-vnni";
    all.supported = [] {
      return avx512::kernels().supported() && __builtin_cpu_supports("avx512vnni") != 0;
    };
    all.integer = integer_kernels;
    return all;
  }();
  return table;
}

}  // namespace avx512_vnni
}  // namespace lockstep::avx
