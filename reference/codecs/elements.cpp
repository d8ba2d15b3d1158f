#include "reference/codecs/elements.hpp"

#include "base/named.hpp"
#include "reference/codecs/dequantize.hpp"
#include "reference/codecs/small_floats.hpp"
#include "reference/tensor/extents.hpp"

namespace lockstep::reference {
namespace {

template <typename Stored>
double plain_at(const std::byte* data, size_t index) {
  return static_cast<double>(load_unaligned<Stored>(data + index * sizeof(Stored)));
}

double f16_at(const std::byte* data, size_t index) {
  return f16_value(load_unaligned<uint16_t>(data + 2 * index));
}

double bf16_at(const std::byte* data, size_t index) {
  return std::bit_cast<float>(uint32_t{load_unaligned<uint16_t>(data + 2 * index)} << 16);
}

template <const SmallFloat& Type>
double fp8_at(const std::byte* data, size_t index) {
  static const auto values = [] {
    std::array<double, 256> all{};
    for (unsigned code = 0; code < all.size(); ++code) all[code] = Type.value_of(code);
    return all;
  }();
  return values[static_cast<size_t>(data[index])];
}

double exponent_at(const std::byte* data, size_t index) {
  const auto code = static_cast<unsigned>(data[index]);
  return code == 255 ? NAN : e8m0_value(code);
}

struct ElementType {
  std::string_view name;
  size_t bytes;
  double (*value_at)(const std::byte*, size_t);
};

constexpr auto element_types = std::to_array<ElementType>({{"F32", 4, plain_at<float>},
                                                           {"F16", 2, f16_at},
                                                           {"BF16", 2, bf16_at},
                                                           {"F64", 8, plain_at<double>},
                                                           {"F8_E4M3", 1, fp8_at<e4m3>},
                                                           {"F8_E5M2", 1, fp8_at<e5m2>},
                                                           {"F8_E8M0", 1, exponent_at},
                                                           {"I64", 8, plain_at<int64_t>},
                                                           {"I32", 4, plain_at<int32_t>},
                                                           {"U32", 4, plain_at<uint32_t>},
                                                           {"I8", 1, plain_at<int8_t>},
                                                           {"U8", 1, plain_at<uint8_t>},
                                                           {"BOOL", 1, plain_at<uint8_t>}});

}  // namespace

Elements::Elements(const StoredTensor& tensor) : data_(tensor.data), size_(count_of(tensor.shape)) {
  const ElementType& type = require_named(element_types, tensor.type_name, "its type");
  if (size_ > tensor.bytes_left / type.bytes) throw Error("it runs past the end of its file");
  element_bytes_ = type.bytes;
  value_at_ = type.value_at;
}

}  // namespace lockstep::reference
