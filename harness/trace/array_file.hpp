#pragma once

#include <filesystem>
#include <vector>

#include "base/mapped_file.hpp"

namespace lockstep {

// An array in a .npy file, or in a raw little-endian .f32, .f16, .bf16 or .i32 file.
class ArrayFile {
 public:
  explicit ArrayFile(const std::filesystem::path& path);
  static bool has_known_extension(const std::filesystem::path& path);

  // One axis, for a raw file.
  const std::vector<size_t>& shape() const { return shape_; }
  size_t size() const { return size_; }
  bool holds_integers() const { return kind_ == 'i' || kind_ == 'u'; }

  // Elements from `first` on, in row-major order.
  void read(size_t first, std::span<double> out) const;
  // Throws unless every element is an integer of 32 bits.
  std::vector<int32_t> integers() const;

 private:
  void parse_npy();
  size_t stored_index(size_t index) const;
  double element(size_t index) const;

  MappedFile file_;
  std::span<const std::byte> data_;
  std::vector<size_t> shape_;
  size_t size_ = 1;
  char kind_ = 'f';  // as numpy has it, or 'b' for bf16
  size_t element_bytes_ = 4;
  bool big_endian_ = false;
  bool column_major_ = false;
};

}  // namespace lockstep
