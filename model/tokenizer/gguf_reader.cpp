#include "model/ollama.hpp"
#include "model/tokenizer/readers.hpp"
#include "model/tokenizer/stages.hpp"
#include "model/tokenizer/word_rules.hpp"

namespace lockstep {
namespace {

bool flag(const GgufMetadata& metadata, std::string_view name, bool fallback) {
  return metadata.number(fmt::format("tokenizer.ggml.{}", name)).value_or(fallback ? 1 : 0) != 0;
}

std::optional<Token> special_id(const GgufMetadata& metadata, std::string_view name,
                                const TokenizerSpec& spec) {
  const auto id = metadata.count(fmt::format("tokenizer.ggml.{}_token_id", name));
  if (!id || *id >= spec.pieces.size()) return std::nullopt;
  return static_cast<Token>(*id);
}

void read_added_tokens(const GgufMetadata& metadata, TokenizerSpec& spec) {
  constexpr double unknown = 2;
  constexpr double control = 3;
  constexpr double user_defined = 4;
  const auto types = metadata.numbers("tokenizer.ggml.token_type");
  for (size_t id = 0; id < std::min(types.size(), spec.pieces.size()); ++id) {
    if (types[id] == unknown || types[id] == control || types[id] == user_defined) {
      spec.added.push_back({spec.pieces[id], static_cast<Token>(id)});
    }
  }
}

void read_sentencepiece(const GgufMetadata& metadata, TokenizerSpec& spec) {
  spec.scores = metadata.numbers("tokenizer.ggml.scores");
  if (spec.scores.size() != spec.pieces.size()) {
    throw Error("{} tokens have {} scores", spec.pieces.size(), spec.scores.size());
  }
  if (flag(metadata, "remove_extra_whitespaces", false)) {
    throw Error("remove_extra_whitespaces is not supported");
  }
  // GGUF has no place for this property of Phi-3's own tokens.
  if (metadata.text("general.architecture") == "phi3") {
    for (AddedToken& token : spec.added) {
      token.strips_right =
          token.text != "<unk>" && token.text != "<s>" && token.text != "<|endoftext|>";
    }
  }
  spec.byte_fallback = true;
  // Gemma adds none, which Ollama's files do not say.
  spec.adds_space = flag(metadata, "add_space_prefix", !is_ollama_gemma3(metadata));
  if (spec.adds_space) spec.normalizers.push_back(stages::prepend(" "));
  spec.normalizers.push_back(stages::replace(Regex::literal(" "), std::string(stages::space_mark)));
}

void read_merges(const GgufMetadata& metadata, const WordRule& rule, TokenizerSpec& spec) {
  for (const std::string_view merge : metadata.texts("tokenizer.ggml.merges")) {
    spec.merges.push_back(parse_merge(merge));
  }
  if (rule.composes || flag(metadata, "normalizer.nfc", false))
    spec.normalizers.emplace_back([](auto text) { return normalize(text, NormalForm::Nfc); });
  spec.whole_words_first = rule.whole_words_first;
  for (const std::string& pattern : rule.patterns)
    spec.pre_tokenizers.push_back(stages::split_on(Regex(pattern)));
  spec.byte_fallback = rule.marks_spaces;
  spec.byte_level = !rule.marks_spaces;
  spec.pre_tokenizers.push_back(stages::rewrite(
      rule.marks_spaces ? stages::replace(Regex::literal(" "), std::string(stages::space_mark))
                        : to_byte_alphabet));
}

}  // namespace

TokenizerSpec read_gguf_tokenizer(const GgufMetadata& metadata) {
  TokenizerSpec spec;
  for (const auto piece : metadata.texts("tokenizer.ggml.tokens")) spec.pieces.emplace_back(piece);
  if (spec.pieces.empty()) throw Error("tokenizer.ggml.tokens is missing");
  read_added_tokens(metadata, spec);
  spec.unknown = special_id(metadata, "unknown", spec);

  const std::string_view kind = metadata.text("tokenizer.ggml.model").value_or("");
  bool adds_bos = true;
  if (kind == "llama") {
    read_sentencepiece(metadata, spec);
  } else if (kind == "gpt2" || kind == "gemma4") {
    const WordRule& rule = word_rule_named(
        kind == "gemma4" ? kind : metadata.text("tokenizer.ggml.pre").value_or("default"));
    read_merges(metadata, rule, spec);
    adds_bos = rule.adds_bos;
  } else {
    throw Error("tokenizer model '{}' is not supported (supported: llama, gpt2, gemma4)", kind);
  }

  const auto required_id = [&](std::string_view name) {
    const auto id = special_id(metadata, name, spec);
    if (!id) throw Error("tokenizer.ggml.{}_token_id is missing", name);
    return *id;
  };
  // Early files of Gemma 4 wrongly ask for no BOS, and llama.cpp overrules them.
  if (flag(metadata, "add_bos_token", adds_bos) || kind == "gemma4")
    spec.prefix = {required_id("bos")};
  if (flag(metadata, "add_eos_token", false)) spec.suffix = {required_id("eos")};
  return spec;
}

}  // namespace lockstep
