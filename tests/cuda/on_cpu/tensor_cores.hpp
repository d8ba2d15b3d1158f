#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "model/precision.hpp"

// Two instructions that a whole warp carries out, with the PTX manual's layouts. A register holds
// two neighbouring 16-bit values of an 8 x 8 matrix: lane l has row l / 4, from column 2 (l % 4).
namespace cuda_on_cpu {

// mma.sync.aligned.m16n8k16.row.col.f32: sums += a b. `a` is four such matrices, down and then
// across, and `b` two, each transposed.
void mma(lockstep::Precision type, std::array<uint32_t, 4> a, std::array<uint32_t, 2> b,
         std::span<float, 4> sums);

// ldmatrix.sync.aligned.m8n8.x4: lanes 8m to 8m + 7 name the rows of matrix m.
std::array<uint32_t, 4> ldmatrix(const uint16_t* row, bool transposed);

}  // namespace cuda_on_cpu
