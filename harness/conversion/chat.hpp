#pragma once

#include "harness/conversion/chat_settings.hpp"
#include "reports/model_comparison.hpp"

namespace lockstep {

// Compares the ids that end a reply, and the text that each chat template gives.
void compare_chats(const ChatSettings& a, const ChatSettings& b,
                   reports::ModelComparison& comparison);

}  // namespace lockstep
