#include "model/tensor_store.hpp"

#include "base/error.hpp"

namespace lockstep {
namespace {

size_t stored_bytes(const std::string& name, const StoredTensor& tensor) {
  constexpr size_t most_values = size_t{1} << 48;
  size_t values = 1;
  for (const size_t extent : tensor.shape) {
    if (__builtin_mul_overflow(values, extent, &values) || values > most_values) {
      throw Error("tensor '{}' has an impossible shape", name);
    }
  }
  const size_t row = tensor.shape.empty() ? 1 : tensor.shape.back();
  if (row % tensor.type->block_values != 0) {
    throw Error("tensor '{}' has rows of {} values, which do not fill {} blocks of {}", name, row,
                tensor.type->name, tensor.type->block_values);
  }
  return bytes_for(tensor.type->type, values);
}

}  // namespace

size_t TensorStore::add(const std::string& name, StoredTensor tensor,
                        std::span<const std::byte> region, size_t offset) {
  const size_t bytes = tensor.type == nullptr ? 0 : stored_bytes(name, tensor);
  if (offset > region.size() || bytes > region.size() - offset) {
    throw Error("the file is truncated: tensor '{}' runs past its end", name);
  }
  tensor.data = region.data() + offset;
  tensor.bytes_left = region.size() - offset;
  if (!tensors.emplace(name, std::move(tensor)).second) {
    throw Error("tensor '{}' is stored twice", name);
  }
  return bytes;
}

}  // namespace lockstep
