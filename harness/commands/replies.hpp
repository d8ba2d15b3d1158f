#pragma once

#include "harness/judge/options.hpp"
#include "harness/models/any_model.hpp"
#include "harness/servers/interview.hpp"

// Judging an engine by its replies alone.
namespace lockstep {

inline constexpr const char* replies_file = "replies.jsonl";

reports::Verdict check_replies(const std::filesystem::path& file, const AnyModel& model,
                               const JudgeOptions& options);

// With `out`, the replies are left in that folder.
reports::Verdict judge_interview(const servers::Interview& interview, const AnyModel& model,
                                 JudgeOptions options,
                                 const std::optional<std::filesystem::path>& out = {});

// Tells a command the precision and cache that the options state.
servers::Target with_numerics(servers::Target target, const JudgeOptions& options);

// Throws on an option that needs tensors.
void require_options_for_replies(const JudgeOptions& options);

}  // namespace lockstep
