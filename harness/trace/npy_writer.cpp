#include "harness/trace/npy_writer.hpp"

#include <cerrno>
#include <cstring>

#include "base/error.hpp"

namespace lockstep {

template <typename Stored>
NpyWriter<Stored>::NpyWriter(const std::filesystem::path& file, const std::vector<size_t>& shape)
    : path_(file), file_(file, std::ios::binary) {
  const char kind = std::is_floating_point_v<Stored> ? 'f' : std::is_signed_v<Stored> ? 'i' : 'u';
  // Version 1, with a header of 118 bytes.
  file_.write("\x93NUMPY\x01\x00\x76\x00", 10);
  file_ << fmt::format(
      "{:<117}\n", fmt::format("{{'descr': '<{}{}', 'fortran_order': False, 'shape': ({},)}}", kind,
                               sizeof(Stored), fmt::join(shape, ", ")));
}

template <typename Stored>
NpyWriter<Stored>& NpyWriter<Stored>::write(std::span<const Stored> values) {
  file_.write(reinterpret_cast<const char*>(values.data()),
              static_cast<std::streamsize>(values.size_bytes()));
  return *this;
}

template <typename Stored>
void NpyWriter<Stored>::finish() {
  file_.close();
  if (!file_) throw Error("cannot write '{}': {}", path_.filename().string(), std::strerror(errno));
}

template class NpyWriter<float>;
template class NpyWriter<double>;
template class NpyWriter<int32_t>;
template class NpyWriter<std::byte>;

}  // namespace lockstep
