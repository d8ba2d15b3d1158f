#pragma once

#include <array>

#include "reference/tensor/timeline.hpp"

// The names in an HDF5 trace that its reader and writer share. docs/traces.md describes them.
namespace lockstep::layout {

inline constexpr const char* version_attribute = "format_version";
inline constexpr const char* checksum_attribute = "xxh3_64";
inline constexpr const char* rewinds = "events/rewinds";
inline constexpr const char* forks = "events/forks";
inline constexpr const char* quantizations = "events/quantizations";
inline constexpr const char* samples = "events/samples";
inline constexpr std::string_view drift_limits = "drift/";
inline constexpr std::string_view row_lists = "rows/";

struct RowColumn {
  const char* name;
  int32_t RowInfo::*member;
};

inline constexpr auto row_columns = std::to_array<RowColumn>({
    {"tokens", &RowInfo::token},
    {"positions", &RowInfo::position},
    {"steps", &RowInfo::step},
    {"sequences", &RowInfo::sequence},
});

}  // namespace lockstep::layout
