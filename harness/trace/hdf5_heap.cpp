#include "harness/trace/hdf5_heap.hpp"

#include <cstdint>

#include "base/error.hpp"

namespace lockstep::hdf5 {
namespace {

using Bytes = std::span<const std::byte>;

[[noreturn]] void throw_damaged() { throw Error("its text attributes are damaged"); }

Bytes slice(Bytes bytes, uint64_t offset, uint64_t size) {
  if (offset > bytes.size() || size > bytes.size() - offset) throw_damaged();
  return bytes.subspan(offset, size);
}

uint64_t little_endian(Bytes bytes, size_t offset, size_t size) {
  const Bytes digits = slice(bytes, offset, size);
  uint64_t value = 0;
  for (size_t i = size; i-- > 0;) value = value << 8 | std::to_integer<uint64_t>(digits[i]);
  return value;
}

std::string_view as_text(Bytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

}  // namespace

// The layout is in the HDF5 format specification, under "Level 1E - Global Heap".
std::string_view text_in_heap(Bytes file, Bytes reference) {
  // Of a collection and of an object alike. The size starts half-way; its low 4 bytes are enough.
  constexpr size_t header_bytes = 16;
  const auto size_in = [](Bytes header) { return little_endian(header, 8, 4); };

  const uint64_t length = little_endian(reference, 0, 4);
  if (length == 0) return {};
  const uint64_t address = little_endian(reference, 4, reference.size() - 8);
  const uint64_t index = little_endian(reference, reference.size() - 4, 4);

  const Bytes header = slice(file, address, header_bytes);
  if (!as_text(header).starts_with("GCOL\1")) throw_damaged();
  const Bytes collection = slice(file, address, size_in(header));
  for (size_t at = header_bytes;;) {
    const Bytes object = slice(collection, at, header_bytes);
    at += header_bytes;
    if (little_endian(object, 0, 2) == index) {
      if (size_in(object) != length) throw_damaged();
      return as_text(slice(collection, at, length));
    }
    at += (size_in(object) + 7) / 8 * 8;
  }
}

}  // namespace lockstep::hdf5
