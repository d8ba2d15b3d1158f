#include "harness/conversion/text_side.hpp"

#include "harness/conversion/chat.hpp"
#include "harness/conversion/vocabulary.hpp"
#include "model/gguf_file.hpp"
#include "model/tokenizer/tokenizer_config.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using reports::ModelComparison;

// Converters let tokenizer_config.json overrule tokenizer.json here, though transformers 5 does
// not.
void follow_tokenizer_config(const std::filesystem::path& folder, TokenizerSpec& spec,
                             ModelComparison& comparison) {
  const TokenizerConfig config(folder);
  for (const auto& [role, ids] : {std::pair{"bos", &spec.prefix}, {"eos", &spec.suffix}}) {
    const auto stated = config.ids_to_add(role, spec);
    if (!stated || *stated == *ids) continue;
    comparison.notes.push_back(
        fmt::format("{}: add_{}_token in tokenizer_config.json gives [{}], which was compared; "
                    "tokenizer.json gives [{}]",
                    folder.string(), role, fmt::join(*stated, ","), fmt::join(*ids, ",")));
    *ids = *stated;
  }
}

// Their texts, by name.
std::map<std::string, std::string> tokenizer_files(const fs::path& folder) {
  std::map<std::string, std::string> files;
  for (const char* name : {"tokenizer.json", "tokenizer.model", "tekken.json", "tiktoken.model",
                           "vocab.json", "vocab.txt", "merges.txt"}) {
    if (fs::exists(folder / name)) files[name] = MappedFile(folder / name).text();
  }
  return files;
}

bool has_a_tokenizer(const fs::path& model) {
  if (fs::is_directory(model)) return !tokenizer_files(model).empty();
  TensorStore store;
  return !read_gguf_parts(model, store).texts("tokenizer.ggml.tokens").empty();
}

}  // namespace

TextSide::TextSide(const ModelFiles& model, ModelComparison& comparison) : path(model.path) {
  try {
    TokenizerSpec spec = model.read_tokenizer();
    if (model.format == ModelFormat::HuggingFace) follow_tokenizer_config(path, spec, comparison);
    tokenizer = std::make_unique<Tokenizer>(std::move(spec));
  } catch (const std::exception& error) {
    why_unread = fmt::format("{}: {}", path.string(), error.what());
  }
  chat = concerning(fmt::format("model '{}'", path.string()), [&] {
    return read_chat_settings(path, tokenizer ? &tokenizer->spec() : nullptr);
  });
}

void compare_text_sides(const TextSide& a, const TextSide& b, size_t ids_in_b,
                        ModelComparison& comparison) {
  if (a.tokenizer && b.tokenizer) {
    comparison.compared_vocabulary = true;
    std::ranges::move(compare_vocabularies(*a.tokenizer, *b.tokenizer, ids_in_b),
                      std::back_inserter(comparison.differences));
  } else if (const auto files = tokenizer_files(a.path);
             !files.empty() && files == tokenizer_files(b.path)) {
    comparison.compared_vocabulary = true;
  } else if (has_a_tokenizer(a.path) || has_a_tokenizer(b.path)) {
    comparison.gaps.push_back("the vocabulary was not compared: " +
                              (a.tokenizer ? b : a).why_unread);
  }
  compare_chats(a.chat, b.chat, comparison);
}

}  // namespace lockstep
