#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/mapped_file.hpp"
#include "model/weight.hpp"

namespace lockstep {

struct StoredTensor {
  std::string type_name;       // as the file has it
  const WeightTypeInfo* type;  // null for a type that is not implemented
  std::vector<size_t> shape;   // outermost first
  const std::byte* data = nullptr;
  size_t bytes_left = 0;  // in its file, from `data` on
};

// The named tensors of a model's files, and the mappings that keep them alive.
struct TensorStore {
  std::vector<MappedFile> files;
  std::map<std::string, StoredTensor, std::less<>> tensors;
  bool is_saved_by_mlx = false;  // whose converter may rename, stack and shift them

  // Adds a tensor that starts `offset` bytes into `region`, after checking that it fits there.
  // Returns its size in bytes, or 0 if its type is not implemented.
  size_t add(const std::string& name, StoredTensor tensor, std::span<const std::byte> region,
             size_t offset);
};

}  // namespace lockstep
