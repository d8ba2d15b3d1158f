#pragma once

#include "harness/judge/options.hpp"

namespace lockstep {

// For a trace that has only replies.
reports::Verdict judge_by_replies(const reference::Graph& graph, const Trace& trace,
                                  const JudgeOptions& options);

}  // namespace lockstep
