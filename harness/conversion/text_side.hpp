#pragma once

#include "harness/conversion/chat_settings.hpp"
#include "model/model_files.hpp"
#include "model/tokenizer/tokenizer.hpp"
#include "reports/model_comparison.hpp"

namespace lockstep {

// All that lies between a user's text and a model's ids.
struct TextSide {
  TextSide(const ModelFiles& model, reports::ModelComparison& comparison);

  std::optional<size_t> pieces() const {
    return tokenizer ? std::optional(tokenizer->spec().pieces.size()) : std::nullopt;
  }

  std::filesystem::path path;
  std::unique_ptr<Tokenizer> tokenizer;  // null if there is none that can be read
  std::string why_unread;
  ChatSettings chat;
};

void compare_text_sides(const TextSide& a, const TextSide& b, size_t ids_in_b,
                        reports::ModelComparison& comparison);

}  // namespace lockstep
