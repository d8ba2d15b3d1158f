#include "model/tokenizer/unicode.hpp"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "base/error.hpp"

namespace lockstep {
namespace {

const uint8_t* as_bytes(std::string_view text) {
  return reinterpret_cast<const uint8_t*>(text.data());
}

utf8proc_ssize_t decode_first(std::string_view text, int32_t& code_point) {
  return utf8proc_iterate(as_bytes(text), std::ssize(text), &code_point);
}

int32_t code_point_of(std::string_view character) {
  int32_t code_point = 0;
  decode_first(character, code_point);
  return code_point;
}

bool is_space(std::string_view character) {
  const int32_t code_point = code_point_of(character);
  const auto category = utf8proc_category(code_point);
  return (code_point >= '\t' && code_point <= '\r') || code_point == 0x85 ||
         (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

// Printable Latin-1 bytes stand for themselves; the rest take the code points from 256 up.
constexpr auto byte_alphabet = [] {
  std::array<int32_t, 256> alphabet{};
  int32_t spare = 256;
  for (int32_t byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    alphabet[static_cast<size_t>(byte)] = printable ? byte : spare++;
  }
  return alphabet;
}();

std::string pcre2_message(int code) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(code, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

}  // namespace

std::vector<std::string_view> utf8_characters(std::string_view text) {
  std::vector<std::string_view> characters;
  for (size_t at = 0; at < text.size(); at += characters.back().size()) {
    int32_t code_point = 0;
    const auto length = decode_first(text.substr(at), code_point);
    if (length < 0) throw Error("the text is not UTF-8 (at byte {})", at);
    characters.push_back(text.substr(at, static_cast<size_t>(length)));
  }
  return characters;
}

std::string normalize(std::string_view text, NormalForm form) {
  const bool composed = form == NormalForm::Nfc || form == NormalForm::Nfkc;
  const bool compatible = form == NormalForm::Nfkc || form == NormalForm::Nfkd;
  const int options = UTF8PROC_STABLE | (composed ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
                      (compatible ? UTF8PROC_COMPAT : 0);
  uint8_t* result = nullptr;
  const auto length = utf8proc_map(as_bytes(text), std::ssize(text), &result,
                                   static_cast<utf8proc_option_t>(options));
  const std::unique_ptr<uint8_t, void (*)(void*)> owner(result, std::free);
  if (length < 0) throw Error("cannot normalise the text: {}", utf8proc_errmsg(length));
  return {reinterpret_cast<const char*>(result), static_cast<size_t>(length)};
}

std::string_view strip_left(std::string_view text) {
  const auto characters = utf8_characters(text);
  const auto first = std::find_if_not(characters.begin(), characters.end(), is_space);
  return first == characters.end() ? text.substr(text.size())
                                   : std::string_view(first->begin(), text.end());
}

std::string_view strip_right(std::string_view text) {
  const auto characters = utf8_characters(text);
  const auto last = std::find_if_not(characters.rbegin(), characters.rend(), is_space);
  return last == characters.rend() ? text.substr(0, 0)
                                   : std::string_view(text.begin(), last->end());
}

std::string to_byte_alphabet(std::string_view bytes) {
  std::string text;
  for (const char byte : bytes) {
    std::array<uint8_t, 4> encoded{};
    const auto length =
        utf8proc_encode_char(byte_alphabet[static_cast<uint8_t>(byte)], encoded.data());
    text.append(encoded.begin(), encoded.begin() + length);
  }
  return text;
}

std::string from_byte_alphabet(std::string_view text) {
  std::string bytes;
  for (const std::string_view character : utf8_characters(text)) {
    const auto* found = std::ranges::find(byte_alphabet, code_point_of(character));
    if (found == byte_alphabet.end()) return std::string(text);
    bytes += static_cast<char>(found - byte_alphabet.begin());
  }
  return bytes;
}

Regex::Regex(std::string_view pattern) : Regex(pattern, PCRE2_UCP) {}

Regex Regex::literal(std::string_view text) { return {text, PCRE2_LITERAL}; }

Regex::Regex(std::string_view pattern, unsigned options) {
  int status = 0;
  size_t offset = 0;
  code_.reset(pcre2_compile(as_bytes(pattern), pattern.size(), options | PCRE2_UTF, &status,
                            &offset, nullptr),
              pcre2_code_free);
  if (!code_) throw Error("pattern '{}' is not supported: {}", pattern, pcre2_message(status));
}

std::vector<std::string_view> Regex::matches(std::string_view text) const {
  const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(
      pcre2_match_data_create_from_pattern(code_.get(), nullptr), pcre2_match_data_free);
  std::vector<std::string_view> found;
  for (size_t at = 0; at < text.size();) {
    const int status = pcre2_match(code_.get(), as_bytes(text), text.size(), at,
                                   PCRE2_NOTEMPTY | PCRE2_NO_UTF_CHECK, match.get(), nullptr);
    if (status == PCRE2_ERROR_NOMATCH) break;
    if (status < 0) throw Error("cannot split the text: {}", pcre2_message(status));
    const size_t* bounds = pcre2_get_ovector_pointer(match.get());
    found.push_back(text.substr(bounds[0], bounds[1] - bounds[0]));
    at = bounds[1];
  }
  return found;
}

}  // namespace lockstep
