#pragma once

#include <bit>
#include <optional>

#include "base/json_file.hpp"
#include "reference/tensor/view.hpp"

// ggml's graph for one token, as lockstep-llama lists it. docs/formats.md describes the file.
namespace lockstep::reference::ggml {

struct Source {
  size_t entry = 0;
  View view;
};

struct Entry {
  int32_t integer(size_t index) const { return settings.at(index); }
  double real(size_t index) const { return std::bit_cast<float>(settings.at(index)); }

  std::string op;  // NONE for a weight, a cache or an input
  std::string name;
  Extents shape = {};
  std::vector<int32_t> settings;
  std::vector<std::optional<Source>> sources;
  std::optional<size_t> layer;
  std::string site;  // if it was recorded
  // Of an input: tokens, positions, mask or values. The last two have a number for each position,
  // which for a mask is how many keys it sees.
  std::string holds;
  std::vector<double> by_position;
};

inline constexpr std::string_view format_name = "lockstep-ggml-graph";

// Throws unless each view lies within an earlier entry.
std::vector<Entry> read_listing(const Json& file);

}  // namespace lockstep::reference::ggml
