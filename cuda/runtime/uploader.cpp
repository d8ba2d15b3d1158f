#include "cuda/runtime/uploader.hpp"

#include <algorithm>

namespace lockstep::cuda {

void Uploader::upload(const Weight& weight, std::byte* to, size_t pitch, size_t threads) {
  constexpr size_t stage_bytes = size_t{16} << 20;
  constexpr size_t worth_threads = size_t{1} << 20;
  const size_t row_bytes = weight.row_bytes();
  const size_t most_rows = std::max<size_t>(stage_bytes / pitch, 1);
  for (size_t first = 0; first < weight.rows; first += most_rows) {
    const size_t rows = std::min(most_rows, weight.rows - first);
    Stage& stage = stages_[turn_++ % stages_.size()];
    if (stage.emptied) wait_for(stage.emptied.get());
    std::byte* pinned = stage.memory.reserve(rows * pitch);
#pragma omp parallel for num_threads(threads) if (rows * pitch >= worth_threads)
    for (size_t row = 0; row < rows; ++row) {
      std::memcpy(pinned + row * pitch, weight.data + (first + row) * row_bytes, row_bytes);
      std::memset(pinned + row * pitch + row_bytes, 0, pitch - row_bytes);
    }
    copy(to + first * pitch, pinned, rows * pitch, stream_);
    stage.emptied = mark(stream_);
  }
}

}  // namespace lockstep::cuda
