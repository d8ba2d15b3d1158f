#pragma once

#include <filesystem>
#include <map>
#include <set>

#include "model/tokenizer/spec.hpp"

namespace lockstep {

// What decides a reply, beside the weights and the tokenizer.
struct ChatSettings {
  std::map<std::string, std::string> templates;       // by name; the usual one is "default"
  std::map<std::string, std::string> special_tokens;  // as a template knows them: "bos_token"
  std::set<Token> stop_ids;                           // that the files state
  std::set<Token> implied_stop_ids;                   // that llama.cpp knows by their text
};

// Of a Hugging Face folder or a GGUF file. `tokenizer` is the model's, or null if it has none.
ChatSettings read_chat_settings(const std::filesystem::path& model, const TokenizerSpec* tokenizer);

}  // namespace lockstep
