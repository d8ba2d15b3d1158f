#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

struct pcre2_real_code_8;

namespace lockstep {

// Throws unless `text` is UTF-8.
std::vector<std::string_view> utf8_characters(std::string_view text);

enum class NormalForm { Nfc, Nfd, Nfkc, Nfkd };
std::string normalize(std::string_view text, NormalForm form);

std::string_view strip_left(std::string_view text);
std::string_view strip_right(std::string_view text);

// Between bytes and the printable alphabet in which byte-level BPE spells them.
std::string to_byte_alphabet(std::string_view bytes);
std::string from_byte_alphabet(std::string_view text);

class Regex {
 public:
  explicit Regex(std::string_view pattern);
  static Regex literal(std::string_view text);

  // The non-empty matches in valid UTF-8, as views of `text`.
  std::vector<std::string_view> matches(std::string_view text) const;

 private:
  Regex(std::string_view pattern, unsigned options);

  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace lockstep
