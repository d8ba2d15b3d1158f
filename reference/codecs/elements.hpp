#pragma once

#include "model/tensor_store.hpp"

namespace lockstep::reference {

// The values of a safetensors tensor, one by one, whatever its type.
class Elements {
 public:
  // Throws on a type that it cannot read, and if the tensor runs past the end of its file.
  explicit Elements(const StoredTensor& tensor);

  double operator[](size_t index) const { return value_at_(data_, index); }
  size_t size() const { return size_; }
  std::span<const std::byte> bytes() const { return {data_, size_ * element_bytes_}; }

 private:
  const std::byte* data_;
  size_t size_;
  size_t element_bytes_ = 0;
  double (*value_at_)(const std::byte* data, size_t index) = nullptr;
};

}  // namespace lockstep::reference
