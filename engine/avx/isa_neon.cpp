#define LOCKSTEP_ISA neon
#define LOCKSTEP_SIMD inline

#include "engine/avx/isa_neon.hpp"

namespace lockstep::avx::neon {

constexpr const char* name = "neon";

// Every 64-bit ARM CPU has it.
bool supported() { return true; }

}  // namespace lockstep::avx::neon

#include "engine/avx/kernels/integer_products.hpp"
#include "engine/avx/kernels/table.hpp"
