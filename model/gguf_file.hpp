#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "model/tensor_store.hpp"

namespace lockstep {

enum class GgufType : uint32_t {
  U8,
  I8,
  U16,
  I16,
  U32,
  I32,
  F32,
  Bool,
  String,
  Array,
  U64,
  I64,
  F64
};

inline constexpr size_t gguf_default_alignment = 32;

// A GGUF file's key-value pairs. Values stay in the mapped file until they are asked for.
class GgufMetadata {
 public:
  struct Value {
    GgufType type;  // of the elements, for an array
    bool is_array;
    size_t count;
    std::span<const std::byte> bytes;
  };

  GgufMetadata(MappedFile file, std::map<std::string, Value, std::less<>> values)
      : file_(std::move(file)), values_(std::move(values)) {}

  std::vector<std::string> keys() const;
  const std::map<std::string, Value, std::less<>>& values() const { return values_; }

  // Absent keys give nothing; a value of the wrong kind throws.
  std::optional<double> number(std::string_view key) const;
  std::optional<size_t> count(std::string_view key) const;
  std::optional<std::string_view> text(std::string_view key) const;
  std::vector<double> numbers(std::string_view key) const;
  std::vector<std::string_view> texts(std::string_view key) const;

  // True if the key holds that number, or a list of nothing else.
  bool holds_only(std::string_view key, double number) const;

 private:
  MappedFile file_;
  std::map<std::string, Value, std::less<>> values_;
};

// Adds the file's tensors to `store` and returns its metadata.
GgufMetadata read_gguf(const std::filesystem::path& path, TensorStore& store);
// The same for all the parts of a split file, given any of them.
GgufMetadata read_gguf_parts(const std::filesystem::path& file, TensorStore& store);

}  // namespace lockstep
