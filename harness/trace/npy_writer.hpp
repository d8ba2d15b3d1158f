#pragma once

#include <filesystem>
#include <fstream>
#include <span>
#include <vector>

namespace lockstep {

// Writes a .npy file of float, double, int32_t or std::byte values, which may arrive in parts.
template <typename Stored>
class NpyWriter {
 public:
  NpyWriter(const std::filesystem::path& file, const std::vector<size_t>& shape);

  template <typename Value>
  NpyWriter& append(const std::vector<Value>& values) {
    return write(std::vector<Stored>(values.begin(), values.end()));
  }
  // Throws if anything could not be written.
  void finish();

 private:
  NpyWriter& write(std::span<const Stored> values);

  std::filesystem::path path_;
  std::ofstream file_;
};

}  // namespace lockstep
