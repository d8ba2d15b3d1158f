#pragma once

#include "base/json_file.hpp"
#include "model/tokenizer/stages.hpp"

namespace lockstep {

// A folder's tokenizer_config.json, which may contradict its tokenizer.json.
class TokenizerConfig {
 public:
  explicit TokenizerConfig(const std::filesystem::path& folder) {
    if (std::filesystem::exists(folder / name))
      json_ = concerning(name, [&] { return read_python_json(folder / name); });
  }

  // With `legacy: false`, Llama's tokenizer class puts a space only before a prompt's first word,
  // and not after each added token.
  void apply_legacy(TokenizerSpec& spec) const {
    if (!field<std::string>(json_, "tokenizer_class", "").starts_with("LlamaTokenizer") ||
        field(json_, "legacy", true))
      return;
    const std::string mark(stages::space_mark);
    spec.normalizers.clear();
    spec.pre_tokenizers = {stages::rewrite(stages::replace(Regex::literal(" "), mark))};
    spec.adds_space = field(json_, "add_prefix_space", true);
    if (spec.adds_space) spec.pre_tokenizers.push_back(stages::ensure_prefix(mark, true));
  }

  // The ids that add_bos_token or add_eos_token asks for; `role` is "bos" or "eos". Nothing if the
  // setting is absent, or its token is not named.
  std::optional<std::vector<Token>> ids_to_add(std::string_view role,
                                               const TokenizerSpec& spec) const {
    const std::string flag = fmt::format("add_{}_token", role);
    if (!has_field(json_, flag)) return std::nullopt;
    if (!field<bool>(json_, flag)) return std::vector<Token>();
    // Older files describe the token in an object.
    const Json token = field(json_, fmt::format("{}_token", role), Json());
    const Json text = token.is_object() ? field(token, "content", Json()) : token;
    for (const AddedToken& added : spec.added) {
      if (text == added.text) return std::vector{added.id};
    }
    return std::nullopt;
  }

 private:
  static constexpr const char* name = "tokenizer_config.json";
  Json json_ = Json::object();
};

}  // namespace lockstep
