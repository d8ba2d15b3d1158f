#include "harness/conversion/chat_settings.hpp"

#include "base/json_file.hpp"
#include "model/gguf_file.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

Json json_if_there(const fs::path& file) {
  if (!fs::exists(file)) return Json::object();
  return concerning(file.filename().string(), [&] { return read_python_json(file); });
}

// A file of its own comes first, as in transformers.
std::map<std::string, std::string> templates_of_folder(const fs::path& folder,
                                                       const Json& tokenizer_config) {
  std::map<std::string, std::string> templates;
  if (const fs::path file = folder / "chat_template.jinja"; fs::exists(file))
    templates["default"] = MappedFile(file).text();
  if (const fs::path more = folder / "additional_chat_templates"; fs::is_directory(more)) {
    for (const fs::path& file : fs::directory_iterator(more)) {
      if (file.extension() == ".jinja") templates[file.stem()] = MappedFile(file).text();
    }
  }
  if (!templates.empty()) return templates;
  const Json stated = field(json_if_there(folder / "chat_template.json"), "chat_template",
                            field(tokenizer_config, "chat_template", Json::array()));
  if (stated.is_string()) return {{"default", stated.get<std::string>()}};
  for (const Json& one : stated)
    templates[field<std::string>(one, "name")] = field<std::string>(one, "template");
  return templates;
}

std::set<Token> stop_ids_of_folder(const fs::path& folder) {
  const Json config = json_if_there(folder / "config.json");
  for (const Json& json : {json_if_there(folder / "generation_config.json"), config,
                           field(config, "text_config", Json::object())}) {
    if (!has_field(json, "eos_token_id")) continue;
    if (!json["eos_token_id"].is_array()) return {field<Token>(json, "eos_token_id")};
    const auto ids = field<std::vector<Token>>(json, "eos_token_id");
    return {ids.begin(), ids.end()};
  }
  return {};
}

ChatSettings of_folder(const fs::path& folder, const TokenizerSpec* tokenizer) {
  const Json config = json_if_there(folder / "tokenizer_config.json");
  const Json older = json_if_there(folder / "special_tokens_map.json");
  ChatSettings settings{templates_of_folder(folder, config), {}, stop_ids_of_folder(folder), {}};
  for (const std::string role : {"bos_token", "eos_token"}) {
    // Older files describe the token in an object.
    const Json token = field(config, role, field(older, role, Json()));
    const Json text = token.is_object() ? field(token, "content", Json()) : token;
    if (text.is_string()) settings.special_tokens[role] = text;
  }
  // Servers stop at the tokenizer's EOS too.
  const auto eos = settings.special_tokens.find("eos_token");
  if (tokenizer == nullptr || eos == settings.special_tokens.end()) return settings;
  const auto added = std::ranges::find(tokenizer->added, eos->second, &AddedToken::text);
  if (added != tokenizer->added.end()) settings.stop_ids.insert(added->id);
  return settings;
}

std::set<Token> implied_by_text(const std::vector<std::string_view>& pieces) {
  std::vector<std::string_view> endings = split(
      "</s> <eos> [EOS] [EOT] <EOT> _<EOT> <turn|> [e~[ <end_of_turn> <end_of_utterance> <|eot|> "
      "<|eot_id|> <|eom_id|> <|end|> <|im_end|> <|ifm|im_end|> <|endoftext|> <|end_of_text|> "
      "<|return|> <|call|> <|calls|> <|flush|> <|tool_response> "
      "<\uFF5Cend\u2581of\u2581sentence\uFF5C>",
      " ");
  const auto has = [&](std::string_view text) { return std::ranges::count(pieces, text) > 0; };
  // In the vocabularies that have these, the others end only a part of a reply, or nothing.
  if (has("<|return|>") || has("<|flush|>")) std::erase(endings, "<|end|>");
  if (has("<|tool_response>")) std::erase(endings, "</s>");
  std::set<Token> ids;
  for (size_t id = 0; id < pieces.size(); ++id) {
    if (std::ranges::count(endings, pieces[id]) > 0) ids.insert(static_cast<Token>(id));
  }
  return ids;
}

ChatSettings of_gguf(const fs::path& file) {
  TensorStore store;
  const GgufMetadata metadata = read_gguf_parts(file, store);
  const std::vector<std::string_view> pieces = metadata.texts("tokenizer.ggml.tokens");
  ChatSettings settings{{}, {}, {}, implied_by_text(pieces)};
  for (const std::string role : {"bos", "eos", "eot", "eom"}) {
    const auto id = metadata.count(fmt::format("tokenizer.ggml.{}_token_id", role));
    if (!id || *id > INT32_MAX) continue;
    const auto token = static_cast<Token>(*id);
    if ((role == "bos" || role == "eos") && *id < pieces.size())
      settings.special_tokens[role + "_token"] = pieces[*id];
    // A converter may state what llama.cpp would know anyway.
    if (role == "eos" || (role != "bos" && !settings.implied_stop_ids.contains(token)))
      settings.stop_ids.insert(token);
  }
  const std::string key = "tokenizer.chat_template";
  for (const std::string& other : metadata.keys()) {
    if (other == key || other.starts_with(key + "."))
      settings.templates[other == key ? "default" : other.substr(key.size() + 1)] =
          metadata.text(other).value();
  }
  return settings;
}

}  // namespace

ChatSettings read_chat_settings(const fs::path& model, const TokenizerSpec* tokenizer) {
  return fs::is_directory(model) ? of_folder(model, tokenizer) : of_gguf(model);
}

}  // namespace lockstep
