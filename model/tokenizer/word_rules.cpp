#include "model/tokenizer/word_rules.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/error.hpp"
#include "base/text.hpp"
#include "model/tokenizer/stages.hpp"

namespace lockstep {
namespace {

template <typename... Patterns>
std::string either(const Patterns&... patterns) {
  return fmt::format("{}", fmt::join(std::vector{std::string_view(patterns)...}, "|"));
}

// The patterns are those of the models' own tokenizers, which llama.cpp sometimes approximates.
std::vector<WordRule> list_word_rules() {
  const std::string gpt2(stages::gpt2_pattern);
  const std::string contraction = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
  const std::string lead = R"([^\r\n\p{L}\p{N}]?)";
  const std::string word = either(contraction, lead + R"(\p{L}+)");
  const std::string digit = R"(\p{N})";
  const std::string digits = R"(\p{N}{1,3})";
  const std::string thousands = digits + R"((?=(?:\p{N}{3})*(?!\p{N})))";
  const std::string signs = R"( ?[^\s\p{L}\p{N}]+)";
  const std::string blanks = R"(\s+(?!\S)|\s+)";
  const std::string breaks = R"(\s*[\r\n]+)";
  const std::string spaces = either(breaks, blanks);
  const std::string rest = either(signs + R"([\r\n]*)", spaces);
  const std::string rest_with_slashes = either(signs + R"([\r\n/]*)", spaces);
  const std::string lines = R"([^\n]+|\n+)";
  const std::string han_and_kana = R"([\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+)";

  // A capital starts a new word. Each letter must satisfy `guard`.
  const auto by_case = [&](const std::string& ending, std::string_view guard = "") {
    const std::string upper = fmt::format("(?:{}{})", guard, R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])");
    const std::string lower = fmt::format("(?:{}{})", guard, R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])");
    return fmt::format("{0}{1}*{2}+{3}|{0}{1}+{2}*{3}", lead, upper, lower, ending);
  };
  const std::string cased_word = by_case(contraction + "?");
  const std::string llama3 = either(word, digits, rest);
  const std::string qwen2 = either(word, digit, rest);
  const std::string gpt4o = either(cased_word, digits, rest_with_slashes);
  const std::string deepseek_word =
      R"([!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+)";
  const std::string symbols = R"( ?[\p{P}\p{S}]+)";
  const std::string deepseek_rest = either(symbols + R"([\r\n]*)", spaces);
  const std::string bloom =
      R"( ?[^(\s|.,!?\x{2026}\x{3002}\x{FF0C}\x{3001}\x{964}\x{6D4}\x{60C})]+)";
  const std::string three_digits = "[0-9]{3}";

  return {
      {"default", {R"([\p{P}$+<=>^~|]+)", gpt2, R"(\p{N}+)", three_digits}},
      {"falcon", {R"([\p{P}$+<=>^~|`]+)", gpt2, three_digits}},
      {"gpt-2 phi-2 mpt olmo jais gigachat a.x-4.0 mellum exaone4 trillion granite-docling "
       "modern-bert",
       {gpt2}},
      {"smollm starcoder refact command-r codeshell exaone minerva-7b mellum2", {digit, gpt2}},
      {"bloom poro-chat gpt3-finnish", {bloom}},
      {"viking", {bloom, digit}},
      {.names = "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano",
       .patterns = {llama3},
       .whole_words_first = true,
       .adds_bos = true},
      {.names = "glm4 glm5", .patterns = {llama3}, .whole_words_first = true},
      {"dbrx smaug-bpe chatglm-bpe", {llama3}},
      {.names = "minicpm5", .patterns = {digits, llama3}, .whole_words_first = true},
      {"k2-horizon",
       {either(contraction, lead + R"([\p{L}\p{M}\x{200C}\x{200D}]+)", digits, rest)}},
      {"jais-2",
       {either(word, digits, signs + R"([\r\n]*)", breaks,
               R"((?:\s{512}|\s{256}|\s{128}|\s{64}|\s{32}|\s{16}|\s{8}|\s{4}|\s{1,2})(?!\S))",
               R"(\s)")}},
      {.names = "qwen2 deepseek-r1-qwen", .patterns = {qwen2}, .composes = true},
      {"stablelm2 hunyuan solar-open grok-2 megrez kormo f2llmv2 domyn-edge bailingmoe "
       "bailingmoe2 llada-moe",
       {qwen2}},
      {.names = "qwen35",
       .patterns = {either(contraction, lead + R"([\p{L}\p{M}]+)", digit,
                           R"( ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*)", spaces)},
       .composes = true},
      {"laguna", {lines, qwen2}},
      {"ufakzeka", {either(lead + R"(\p{L}+)", digit, rest)}},
      {"seed-coder", {either(word, digit, signs, spaces)}},
      {"exaone-moe",
       {either(contraction, lead + R"((?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+)", digit,
               signs + R"([\r\n/]?)", spaces)}},
      {.names = "tekken pixtral",
       .patterns = {either(by_case(""), digit, rest_with_slashes)},
       .whole_words_first = true,
       .adds_bos = true},
      {.names = "tekken-num3",
       .patterns = {either(by_case(""), thousands, rest_with_slashes)},
       .whole_words_first = true,
       .adds_bos = true},
      {"gpt-4o llama4 kanana2 talkie minimax-m2", {gpt4o}},
      {.names = "inkling2 granite-embed-multi-97m", .patterns = {gpt4o}, .whole_words_first = true},
      {"tiny_aya cohere2moe", {thousands, gpt4o}},
      {"kimi-k2",
       {either(R"(\p{sc:Han}+)", by_case(contraction + "?", R"((?!\p{sc:Han}))"), digits, rest)}},
      {.names = "youtu",
       .patterns = {either(R"([\x{AC00}-\x{D7A3}\x{3131}-\x{318E}]+)",
                           R"([\x{FF01}\x{2026}\x{201C}\x{201D}\x{2018}\x{2019}\x{2014}\x{FF1A})"
                           R"(\x{FF1B}\x{FF0C}\x{3001}-\x{303F}\x{FE30}-\x{FE4F}]+)",
                           R"([\x{3105}-\x{312F}]+)", han_and_kana),
                    either(cased_word, digit, rest_with_slashes)},
       .whole_words_first = true},
      {"deepseek-v3 hunyuan-dense hy_v4 joyai-llm",
       {digits, han_and_kana, either(deepseek_word, deepseek_rest)}},
      {"spark2_5",
       {digits, han_and_kana, either(deepseek_word, symbols, R"([\r\n])", blanks), digit}},
      {"flint", {digits, han_and_kana, either(cased_word, deepseek_rest)}},
      {"afmoe",
       {thousands,
        R"([\x{E40}-\x{EFF}\x{1000}-\x{109F}\x{1100}-\x{11FF}\x{1780}-\x{17FF}\x{2F00}-\x{2FDF})"
        R"(\x{3040}-\x{30FF}\x{3400}-\x{4DBF}\x{4E00}-\x{9FFF}\x{A9E0}-\x{A9FF}\x{AA60}-\x{AA7F})"
        R"(\x{AC00}-\x{D7AF}\x{F900}-\x{FAFF}\x{FF65}-\x{FF9F}]+)",
        either(deepseek_word, deepseek_rest)}},
      {"deepseek-coder",
       {R"([\r\n])", R"(\s?\p{L}+)", R"(\s?\p{P}+)", R"([\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]+)",
        digit}},
      {"superbpe", {thousands}},
      {"zonos3", {either(digits, R"( ?[^\s\p{L}\p{N}]{2,}[\r\n/]*)", R"( +(?!\S))")}},
      {.names = "gemma4 granite-embed-multi-311m",
       .patterns = {lines},
       .adds_bos = true,
       .marks_spaces = true},
      {.names = "sarvam-moe domyn-small", .patterns = {lines}, .marks_spaces = true},
  };
}

}  // namespace

const WordRule& word_rule_named(std::string_view name) {
  static const std::vector<WordRule> rules = list_word_rules();
  for (const WordRule& rule : rules) {
    if (is_among(name, rule.names)) return rule;
  }
  throw Unsupported("pre-tokenizer '{}' is not supported", name);
}

}  // namespace lockstep
