#include "base/json_file.hpp"
#include "base/named.hpp"
#include "model/tokenizer/readers.hpp"
#include "model/tokenizer/stages.hpp"

namespace lockstep {
namespace {

using stages::Delimiter;

constexpr auto normal_forms = std::to_array<Choice<NormalForm>>({
    {"NFC", NormalForm::Nfc},
    {"NFD", NormalForm::Nfd},
    {"NFKC", NormalForm::Nfkc},
    {"NFKD", NormalForm::Nfkd},
});

constexpr auto delimiters = std::to_array<Choice<Delimiter>>({
    {"Isolated", Delimiter::Isolated},
    {"Removed", Delimiter::Removed},
    {"MergedWithPrevious", Delimiter::MergedWithPrevious},
    {"MergedWithNext", Delimiter::MergedWithNext},
});

// The stages under `key`, with a Sequence of them opened up.
std::vector<Json> stages_of(const Json& json, const std::string& key, const std::string& members) {
  if (!has_field(json, key)) return {};
  const Json& stage = json[key];
  if (field<std::string>(stage, "type") != "Sequence") return {stage};
  return field<std::vector<Json>>(stage, members);
}

Regex pattern_of(const Json& stage) {
  const auto pattern = field<Json>(stage, "pattern");
  return has_field(pattern, "Regex") ? Regex(field<std::string>(pattern, "Regex"))
                                     : Regex::literal(field<std::string>(pattern, "String"));
}

void add_normalizer(const Json& stage, TokenizerSpec& spec) {
  const auto type = field<std::string>(stage, "type");
  if (type == "Prepend") {
    spec.normalizers.push_back(stages::prepend(field<std::string>(stage, "prepend")));
    spec.adds_space = true;
  } else if (type == "Replace") {
    spec.normalizers.push_back(
        stages::replace(pattern_of(stage), field<std::string>(stage, "content")));
  } else if (const auto* form = find_named(normal_forms, type)) {
    spec.normalizers.emplace_back([form](auto text) { return normalize(text, form->value); });
  } else {
    throw Error("normalizer '{}' is not supported", type);
  }
}

void add_metaspace(const Json& stage, TokenizerSpec& spec) {
  const auto mark = field<std::string>(stage, "replacement");
  const auto scheme = field<std::string>(
      stage, "prepend_scheme", field(stage, "add_prefix_space", true) ? "always" : "never");
  auto& chain = spec.pre_tokenizers;
  chain.push_back(stages::rewrite(stages::replace(Regex::literal(" "), mark)));
  if (scheme != "never") {
    chain.push_back(stages::ensure_prefix(mark, scheme == "first"));
    spec.adds_space = true;
  }
  if (field(stage, "split", true)) {
    chain.push_back(stages::split_on(Regex::literal(mark), Delimiter::MergedWithNext));
  }
}

void add_pre_tokenizer(const Json& stage, TokenizerSpec& spec) {
  const auto type = field<std::string>(stage, "type");
  auto& chain = spec.pre_tokenizers;
  if (type == "ByteLevel") {
    if (field(stage, "add_prefix_space", true)) chain.push_back(stages::ensure_prefix(" ", false));
    if (field(stage, "use_regex", true))
      chain.push_back(stages::split_on(Regex(stages::gpt2_pattern)));
    chain.push_back(stages::rewrite(to_byte_alphabet));
    spec.byte_level = true;
  } else if (type == "Split") {
    const auto& delimiter =
        require_named(delimiters, field<std::string>(stage, "behavior"), "split behavior");
    chain.push_back(
        stages::split_on(pattern_of(stage), delimiter.value, field(stage, "invert", false)));
  } else if (type == "Digits") {
    const bool singly = field(stage, "individual_digits", false);
    chain.push_back(stages::split_on(Regex(singly ? R"(\p{N})" : R"(\p{N}+)")));
  } else if (type == "Metaspace") {
    add_metaspace(stage, spec);
  } else {
    throw Error("pre-tokenizer '{}' is not supported", type);
  }
}

void add_post_processor(const Json& stage, TokenizerSpec& spec) {
  const auto type = field<std::string>(stage, "type");
  if (type == "ByteLevel") return;  // it only moves offsets
  if (type != "TemplateProcessing") throw Error("post-processor '{}' is not supported", type);
  std::vector<Token>* side = &spec.prefix;
  for (const Json& item : field<Json>(stage, "single")) {
    if (item.contains("Sequence")) {
      side = &spec.suffix;
      continue;
    }
    const auto name = field<std::string>(field<Json>(item, "SpecialToken"), "id");
    const auto special = field<Json>(field<Json>(stage, "special_tokens"), name);
    for (const Token id : field<std::vector<Token>>(special, "ids")) side->push_back(id);
  }
}

void read_vocabulary(const Json& model, TokenizerSpec& spec) {
  constexpr size_t most_pieces = 1U << 22;
  const auto unknown = field<std::string>(model, "unk_token", "");
  for (const auto& [piece, value] : model.at("vocab").items()) {
    if (!is_exact_as<size_t>(value) || value >= most_pieces)
      throw Error("piece '{}' has id {}", piece, value.dump());
    const auto id = value.get<size_t>();
    spec.pieces.resize(std::max(spec.pieces.size(), id + 1));
    spec.pieces[id] = piece;
    if (!unknown.empty() && piece == unknown) spec.unknown = static_cast<Token>(id);
  }
  for (const Json& merge : model.at("merges")) {
    // Older files write "a b", newer ones ["a", "b"].
    spec.merges.push_back(merge.is_string() ? parse_merge(merge.get<std::string>())
                                            : merge.get<std::pair<std::string, std::string>>());
  }
}

void read_bpe(const Json& model, TokenizerSpec& spec) {
  const auto type = field<std::string>(model, "type", "BPE");
  if (type != "BPE") throw Error("tokenizer model '{}' is not supported (supported: BPE)", type);
  for (const auto* key : {"continuing_subword_prefix", "end_of_word_suffix", "dropout"}) {
    if (has_field(model, key) && model[key] != "" && model[key] != 0) {
      throw Error("'{}' is not supported", key);
    }
  }
  spec.byte_fallback = field(model, "byte_fallback", false);
  spec.fuses_unknown = field(model, "fuse_unk", false);
  spec.whole_words_first = field(model, "ignore_merges", false);
  read_vocabulary(model, spec);
}

}  // namespace

TokenizerSpec read_tokenizer_json(const std::filesystem::path& path) {
  const Json json = read_json_object(path);
  TokenizerSpec spec;
  read_bpe(json.at("model"), spec);
  for (const Json& token : field(json, "added_tokens", Json::array())) {
    if (field(token, "single_word", false)) throw Error("single_word tokens are not supported");
    spec.added.push_back({field<std::string>(token, "content"), field<Token>(token, "id"),
                          field(token, "lstrip", false), field(token, "rstrip", false),
                          field(token, "normalized", false)});
  }
  for (const Json& stage : stages_of(json, "normalizer", "normalizers"))
    add_normalizer(stage, spec);
  for (const Json& stage : stages_of(json, "pre_tokenizer", "pretokenizers")) {
    add_pre_tokenizer(stage, spec);
  }
  for (const Json& stage : stages_of(json, "post_processor", "processors")) {
    add_post_processor(stage, spec);
  }
  return spec;
}

}  // namespace lockstep
