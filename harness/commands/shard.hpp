#pragma once

#include "harness/commands/options.hpp"

namespace lockstep {

// Consecutive layers, as evenly as they divide. What is before them goes with the first layer, and
// what is after them with the last.
RowRange nodes_of(const reports::Shard& shard, const reference::Graph& graph);

// As Shard::job: a checksum of the trace's content, the model, its graph and the options, so that a
// verdict that is left from another run is not merged with this one's.
std::string job_id(const Trace& trace, const AnyModel& model, const JudgeOptions& options,
                   std::span<const Token> input);

}  // namespace lockstep
