#pragma once

#include "harness/trace/trace.hpp"

// A recorder ends by sealing its dump with a checksum of each file. That tells what the engine did
// from what happened to the folder afterwards.
namespace lockstep {

// Holds the parts of a dump to its seal, if it has or should have one. This gives them their
// checksums, and finds what is missing or new. `meta` is the text of meta.json.
void read_seal(const std::filesystem::path& folder, std::string_view meta, Trace& trace);

// The names of all that has changed since the recording. This reads the files, or only share
// `index` of `count`.
std::vector<std::string> find_altered(const Trace& trace, size_t index = 0, size_t count = 1);

// The same for two traces only if they hold the same run.
std::string content_id(const Trace& trace);

}  // namespace lockstep
