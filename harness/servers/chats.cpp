#include "harness/servers/chats.hpp"

#include "base/python.hpp"

namespace lockstep::servers {

std::vector<std::vector<std::vector<Token>>> prompts_of_chats(const ChatSettings& settings,
                                                              const Tokenizer& tokenizer,
                                                              const Json& chats) {
  if (!settings.templates.contains("default")) throw Error("the model has no chat template");
  Json jobs = Json::array();
  for (const int days : {0, -1, 1}) {
    jobs.push_back({{"template", settings.templates.at("default")},
                    {"tokens", settings.special_tokens},
                    {"chats", chats},
                    {"days", days}});
  }
  const Json by_day = Json::parse(run_python({.module = "chat_templates",
                                              .arguments = {},
                                              .input = as_text(jobs),
                                              .result = "rendering",
                                              .packages = "transformers jinja2",
                                              .limit = std::chrono::minutes(2)}));
  std::vector<std::vector<std::vector<Token>>> prompts(chats.size());
  for (const Json& renderings : by_day) {
    for (size_t i = 0; i < chats.size(); ++i) {
      if (!renderings.at(i).contains("text")) continue;
      // A template writes its own BOS.
      const std::vector<Token> ids = tokenizer.encode(field<std::string>(renderings[i], "text"));
      prompts[i].emplace_back(ids.begin() + std::ssize(tokenizer.spec().prefix),
                              ids.end() - std::ssize(tokenizer.spec().suffix));
    }
  }
  return prompts;
}

}  // namespace lockstep::servers
