#pragma once

#include <array>

#include "reference/tensor/timeline.hpp"

// The names in a trace that its readers and writers share. docs/formats.md describes them.
namespace lockstep::layout {

inline constexpr const char* version_attribute = "format_version";
inline constexpr const char* checksum_attribute = "xxh3_64";
inline constexpr const char* rewinds = "events/rewinds";
inline constexpr const char* forks = "events/forks";
inline constexpr const char* quantizations = "events/quantizations";
inline constexpr const char* samples = "events/samples";
inline constexpr const char* scores = "events/scores";
inline constexpr const char* scored_samples = "events/scored";
inline constexpr std::string_view drift_limits = "drift/";
inline constexpr std::string_view row_lists = "rows/";

// In a dump folder.
inline constexpr const char* seal_file = "seal.json";
inline constexpr const char* scores_file = "sampled.scores";
inline constexpr auto files_of_a_step = std::to_array<std::string_view>(
    {"tokens", "positions", "sequences", "rewind", "fork", "quantize", "sampled", scores_file});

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
