#pragma once

#include <span>

#include "base/json_file.hpp"
#include "model/config.hpp"

namespace lockstep::servers {

struct Question {
  std::string condition;   // under which a fault would show, such as "a long prompt"
  std::vector<Token> ids;  // the prompt, as the model has it
  std::string text = {};   // the same for a server that takes no ids
  Json messages = {};      // or for a chat
  size_t tokens = 0;       // to generate
  size_t seed = 0;
  std::optional<Token> forced = {};
  std::span<const Token> parts_of_characters = {};  // all of the model's
};

// One way to ask a server for logprobs. Each samples at temperature 1, where it does not matter
// whether they are taken before or after the division.
struct Api {
  enum class Takes { Ids, Text, Chat };

  const char* path;
  Takes takes;
  size_t longest_top;
  Json (*body)(const Question& question, size_t top);
  bool can_force = true;
  // It does not say which token it chose, so it is asked for the likeliest.
  bool is_greedy = false;
  bool gives_stop_token = false;
};

extern const Api llama_server_api;
extern const Api sglang_api;
extern const Api vllm_api;
extern const Api ollama_api;
extern const Api mlx_api;
extern const Api mlx_chat_api;
extern const Api openai_ids_api;
extern const Api openai_text_api;
extern const Api openai_chat_api;

}  // namespace lockstep::servers
