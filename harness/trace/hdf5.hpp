#pragma once

#include <hdf5.h>

#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/mapped_file.hpp"
#include "reference/tensor/matrix.hpp"

// The few HDF5 calls that traces need, with handles that close themselves and errors that throw.
namespace lockstep::hdf5 {

class Handle {
 public:
  // Throws the library's latest error if `id` is not valid.
  explicit Handle(hid_t id);
  Handle(Handle&& other) noexcept : id_(std::exchange(other.id_, H5I_INVALID_HID)) {}
  ~Handle();

  // Unlike the destructor, this reports a failure to write.
  void close();
  // NOLINTNEXTLINE(google-explicit-constructor): handles are passed straight to the C API
  operator hid_t() const { return id_; }

 private:
  hid_t id_;
};

// For the calling thread. Opening or creating a file does this too.
void keep_errors_quiet();

Handle create_file(const std::filesystem::path& path);
Handle open_file(const std::filesystem::path& path);

// Throws on links and storage that lead outside the file.
std::vector<std::string> list_datasets(hid_t file);

void write_text(hid_t object, const char* name, const std::string& text);
void write_integer(hid_t object, const char* name, int value);
// `file` is the one that holds `object`.
std::optional<std::string> read_text(hid_t object, const char* name, const MappedFile& file);
std::optional<int> read_integer(hid_t object, const char* name);

class Dataset {
 public:
  Dataset(hid_t file, const std::string& path);
  // Creates it, with the groups above it. It is contiguous unless it is compressed.
  Dataset(hid_t file, const std::string& path, hid_t type, const std::vector<hsize_t>& shape,
          bool compressed);

  const Handle& handle() const { return handle_; }
  Handle type() const { return Handle(H5Dget_type(handle_)); }
  const std::vector<hsize_t>& shape() const { return shape_; }
  size_t rows() const { return shape_[0]; }
  size_t cols() const;

  // False if its values are said to lie in one piece, but not within a file of that size.
  bool fits_in(size_t file_bytes) const;
  // Where its values are in the file, if they lie there as an array of floats.
  std::optional<size_t> offset_of_floats() const;

  void close() { handle_.close(); }
  void read(RowRange rows, hid_t memory_type, void* out) const;
  void write(RowRange rows, hid_t memory_type, const void* values) const;

 private:
  // The rows in memory and in the file.
  std::pair<Handle, Handle> select(RowRange rows) const;

  Handle handle_;
  std::vector<hsize_t> shape_;
};

}  // namespace lockstep::hdf5
