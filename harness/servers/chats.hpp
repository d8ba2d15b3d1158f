#pragma once

#include "base/json_file.hpp"
#include "harness/conversion/chat_settings.hpp"
#include "model/tokenizer/tokenizer.hpp"

namespace lockstep::servers {

// For each chat, the prompts that the model's own template may make of it. There are none if it
// refuses the chat, and several if it prints the date, which a server may have as a day earlier or
// later. Today's comes first. Throws if there is no template, or no Python to run it.
std::vector<std::vector<std::vector<Token>>> prompts_of_chats(const ChatSettings& settings,
                                                              const Tokenizer& tokenizer,
                                                              const Json& chats);

}  // namespace lockstep::servers
