#define LOCKSTEP_ISA avx512
#define LOCKSTEP_SIMD __attribute__((target("avx512f,avx512bw,avx2,fma,f16c"))) inline

#include "engine/avx/isa_avx512.hpp"

namespace lockstep::avx::avx512 {

constexpr const char* name = "avx512";

bool supported() { return __builtin_cpu_supports("avx512bw") != 0; }

}  // namespace lockstep::avx::avx512

#include "engine/avx/kernels/integer_products.hpp"
#include "engine/avx/kernels/table.hpp"
