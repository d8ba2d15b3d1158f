#pragma once

#include "harness/trace/trace.hpp"

namespace lockstep {

// Any trace as a new dump folder. A golden's limits have no place there.
void save_dump_folder(const Trace& trace, const std::filesystem::path& folder, bool float64);

}  // namespace lockstep
