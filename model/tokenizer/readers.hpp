#pragma once

#include <filesystem>

#include "base/error.hpp"
#include "model/gguf_file.hpp"
#include "model/tokenizer/spec.hpp"

namespace lockstep {

// From "left right".
inline std::pair<std::string, std::string> parse_merge(std::string_view merge) {
  const size_t gap = merge.find(' ', 1);
  if (gap == std::string_view::npos) throw Error("merge '{}' is not a pair", merge);
  return {std::string(merge.substr(0, gap)), std::string(merge.substr(gap + 1))};
}

// Both throw, naming it, on any part of a tokenizer that is not implemented.
TokenizerSpec read_gguf_tokenizer(const GgufMetadata& metadata);
TokenizerSpec read_tokenizer_json(const std::filesystem::path& path);

}  // namespace lockstep
