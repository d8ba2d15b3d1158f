#include "harness/trace/array_file.hpp"

#include <algorithm>
#include <bit>

#include "base/named.hpp"
#include "base/text.hpp"
#include "reference/codecs/dequantize.hpp"

namespace lockstep {
namespace {

struct RawType {
  std::string_view name;
  char kind;
  size_t bytes;
};

constexpr auto raw_types = std::to_array<RawType>(
    {{".f32", 'f', 4}, {".f16", 'f', 2}, {".bf16", 'b', 2}, {".i32", 'i', 4}});

// What stands between `open` and `close` after a key of the header, which is a Python dictionary.
std::string_view entry(std::string_view header, std::string_view key, std::string_view open,
                       std::string_view close) {
  const size_t at = header.find(key);
  const size_t begin = header.find_first_of(open, header.find(':', at));
  const size_t end =
      begin == std::string_view::npos ? begin : header.find_first_of(close, begin + 1);
  if (end == std::string_view::npos) throw Error("its .npy header has no {}", key);
  return header.substr(begin + 1, end - begin - 1);
}

}  // namespace

bool ArrayFile::has_known_extension(const std::filesystem::path& path) {
  return path.extension() == ".npy" || find_named(raw_types, path.extension().string()) != nullptr;
}

ArrayFile::ArrayFile(const std::filesystem::path& path) : file_(path), data_(file_.bytes()) {
  if (const RawType* raw = find_named(raw_types, path.extension().string())) {
    kind_ = raw->kind;
    element_bytes_ = raw->bytes;
    shape_ = {data_.size() / element_bytes_};
  } else {
    parse_npy();
  }
  for (const size_t extent : shape_) {
    if (__builtin_mul_overflow(size_, extent, &size_)) throw Error("its shape is impossible");
  }
  if (size_ != data_.size() / element_bytes_ || data_.size() % element_bytes_ != 0) {
    throw Error("it is truncated or too long: {} bytes for {} values of {} bytes", data_.size(),
                size_, element_bytes_);
  }
}

void ArrayFile::parse_npy() {
  file_.reject_placeholder();
  const std::string_view text = file_.text();
  if (!text.starts_with("\x93NUMPY") || text.size() < 12) throw Error("not a .npy file");
  const bool short_length = text[6] == 1;
  const size_t start = short_length ? 10 : 12;
  const size_t length =
      short_length ? load_unaligned<uint16_t>(&data_[8]) : load_unaligned<uint32_t>(&data_[8]);
  constexpr size_t longest_header = 1 << 16;
  if (length > longest_header)
    throw Error("its header has {} bytes; the limit is {}", length, longest_header);
  if (length > text.size() - start) throw Error("it is truncated: its header runs past its end");
  const std::string_view header = text.substr(start, length);
  data_ = data_.subspan(start + length);

  const std::string_view type = entry(header, "descr", "'\"", "'\"");
  constexpr auto readable = std::to_array<std::string_view>(
      {"f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "b1"});
  if (type.size() != 3 || std::ranges::count(readable, type.substr(1)) == 0) {
    throw Error("its element type '{}' is not supported; save floats or integers", type);
  }
  big_endian_ = type[0] == '>';
  kind_ = type[1] == 'b' ? 'u' : type[1];  // numpy's truth values are bytes
  element_bytes_ = static_cast<size_t>(type[2] - '0');
  column_major_ = entry(header, "fortran_order", ":", ",}").find("True") != std::string_view::npos;
  for (const std::string_view extent : split(entry(header, "shape", "(", ")"), ", L"))
    shape_.push_back(parse_count(extent, "extent"));
  if (shape_.empty()) shape_ = {1};
}

size_t ArrayFile::stored_index(size_t index) const {
  if (!column_major_) return index;
  size_t stored = 0;
  for (size_t axis = shape_.size(); axis-- > 0; index /= shape_[axis])
    stored = stored * shape_[axis] + index % shape_[axis];
  return stored;
}

double ArrayFile::element(size_t index) const {
  uint64_t bits = 0;
  std::memcpy(&bits, &data_[stored_index(index) * element_bytes_], element_bytes_);
  const size_t unused_bits = 64 - 8 * element_bytes_;
  if (big_endian_) bits = __builtin_bswap64(bits) >> unused_bits;
  if (kind_ == 'u') return static_cast<double>(bits);
  if (kind_ == 'i')
    return static_cast<double>(static_cast<int64_t>(bits << unused_bits) >> unused_bits);
  if (element_bytes_ == 8) return std::bit_cast<double>(bits);
  if (element_bytes_ == 2 && kind_ == 'f') return reference::f16_value(static_cast<uint16_t>(bits));
  return std::bit_cast<float>(static_cast<uint32_t>(kind_ == 'b' ? bits << 16 : bits));
}

void ArrayFile::read(size_t first, std::span<double> out) const {
  if (first + out.size() > size_) throw Error("it has changed since it was opened");
  if (kind_ == 'f' && element_bytes_ == sizeof(float) && !big_endian_ && !column_major_) {
    const std::byte* floats = data_.data() + first * sizeof(float);
    for (size_t i = 0; i < out.size(); ++i)
      out[i] = load_unaligned<float>(floats + i * sizeof(float));
    return;
  }
  for (size_t i = 0; i < out.size(); ++i) out[i] = element(first + i);
}

std::vector<int32_t> ArrayFile::integers() const {
  if (size_ > 0 && !holds_integers()) throw Error("it must hold integers");
  constexpr size_t most_integers = size_t{1} << 24;
  if (size_ > most_integers)
    throw Error("it has {} integers; the limit is {}", size_, most_integers);
  std::vector<int32_t> values(size_);
  for (size_t i = 0; i < size_; ++i) {
    const double value = element(i);
    if (value < INT32_MIN || value > INT32_MAX) throw Error("{} does not fit in 32 bits", value);
    values[i] = static_cast<int32_t>(value);
  }
  return values;
}

}  // namespace lockstep
