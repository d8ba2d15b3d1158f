#include "tests/cuda/on_cpu/tensor_cores.hpp"

#include <cstring>

#include "tests/cuda/on_cpu/arithmetic.hpp"
#include "tests/cuda/on_cpu/card.hpp"
#include "tests/cuda/on_cpu/threads.hpp"

namespace cuda_on_cpu {

void mma(lockstep::Precision type, std::array<uint32_t, 4> a, std::array<uint32_t, 2> b,
         std::span<float, 4> sums) {
  require(card().architecture >= 80, "mma.m16n8k16 needs sm_80");
  // A lane holds four of the 16 terms of two rows and one column.
  using Terms = std::array<float, 4>;
  struct Share {
    std::array<Terms, 2> rows;
    Terms column;
  };
  const auto widen = type == lockstep::Precision::F16 ? from_f16 : from_bf16;
  const auto terms = [&](uint32_t first, uint32_t second) {
    return Terms{widen(first), widen(first >> 16), widen(second), widen(second >> 16)};
  };
  const auto& shares = exchange(Share{{terms(a[0], a[2]), terms(a[1], a[3])}, terms(b[0], b[1])});
  for (unsigned i = 0; i < sums.size(); ++i) {
    const unsigned column = lane() % 4 * 2 + i % 2;
    double products = 0;
    for (unsigned holder = 0; holder < 4; ++holder) {
      const Terms& left = shares[lane() / 4 * 4 + holder].rows[i / 2];
      const Terms& right = shares[column * 4 + holder].column;
      for (unsigned k = 0; k < left.size(); ++k) products += double{left[k]} * right[k];
    }
    sums[i] = tensor_core_add(sums[i], products);
  }
}

std::array<uint32_t, 4> ldmatrix(const uint16_t* row, bool transposed) {
  std::array<uint16_t, 8> own{};
  require(is_shared(row, sizeof own), "ldmatrix reads outside shared memory");
  require(reinterpret_cast<uintptr_t>(row) % sizeof own == 0, "ldmatrix reads a misaligned row");
  std::memcpy(own.data(), row, sizeof own);
  const auto& rows = exchange(own);
  std::array<uint32_t, 4> registers{};
  for (unsigned matrix = 0; matrix < registers.size(); ++matrix) {
    const auto at = [&](unsigned column) -> uint32_t {
      return transposed ? rows[8 * matrix + column][lane() / 4]
                        : rows[8 * matrix + lane() / 4][column];
    };
    registers[matrix] = at(lane() % 4 * 2) | at(lane() % 4 * 2 + 1) << 16;
  }
  return registers;
}

}  // namespace cuda_on_cpu
