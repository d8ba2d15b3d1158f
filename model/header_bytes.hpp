#pragma once

#include <cstdint>
#include <string>

#include "model/gguf_file.hpp"

// What writers of GGUF and safetensors files put their headers together from.
namespace lockstep {

// A number as it lies in memory, or a text after its length.
template <typename Value>
void append_bytes(std::string& out, const Value& value) {
  if constexpr (std::is_convertible_v<Value, std::string_view>) {
    append_bytes<uint64_t>(out, std::string_view(value).size());
    out += value;
  } else {
    out.append(reinterpret_cast<const char*>(&value), sizeof value);
  }
}

inline std::string gguf_padding_after(size_t size) {
  std::string zeros(
      (gguf_default_alignment - size % gguf_default_alignment) % gguf_default_alignment, '\0');
  return zeros;
}

inline std::string safetensors_header(std::string json) {
  json.append((8 - json.size() % 8) % 8, ' ');
  std::string header;
  append_bytes(header, json);
  return header;
}

}  // namespace lockstep
