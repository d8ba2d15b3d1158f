#include "harness/conversion/chat.hpp"

#include "base/json_file.hpp"
#include "base/python.hpp"

namespace lockstep {
namespace {

using reports::ModelComparison;

// Those that `own` states, and at which `other` goes on.
std::vector<Token> unshared_stop_ids(const ChatSettings& own, const ChatSettings& other) {
  std::vector<Token> ids;
  for (const Token id : own.stop_ids) {
    if (!other.stop_ids.contains(id) && !other.implied_stop_ids.contains(id)) ids.push_back(id);
  }
  return ids;
}

void compare_stop_ids(const ChatSettings& a, const ChatSettings& b, ModelComparison& comparison) {
  if (a.stop_ids.empty()) return;  // a converter must then choose one
  std::vector<std::string> details;
  for (const auto& [name, ids] :
       {std::pair{'A', unshared_stop_ids(a, b)}, {'B', unshared_stop_ids(b, a)}}) {
    if (!ids.empty())
      details.push_back(fmt::format("only {} stops at [{}]", name, fmt::join(ids, ",")));
  }
  if (details.empty()) return;
  comparison.differences.push_back(
      {"vocabulary", "ids that stop a reply", "", fmt::format("{}", fmt::join(details, "; "))});
}

// With only the special tokens that it uses, so that equal jobs give equal text.
Json job_of(const ChatSettings& settings, const std::string& name) {
  const std::string& text = settings.templates.at(name);
  Json tokens = Json::object();
  for (const auto& [role, token] : settings.special_tokens) {
    if (text.find(role) != std::string::npos) tokens[role] = token;
  }
  return {{"template", text}, {"tokens", tokens}};
}

std::string how_renderings_differ(const Json& a, const Json& b) {
  if (b.contains("error")) return "B fails with " + as_text(b["error"]);
  constexpr size_t before = 20;
  constexpr size_t shown = 60;
  const auto ours = field<std::string>(a, "text");
  const auto theirs = field<std::string>(b, "text");
  const auto same = static_cast<size_t>(std::ranges::mismatch(ours, theirs).in1 - ours.begin());
  const size_t start = same - std::min(same, before);
  return fmt::format("from byte {}: {} in A, {} in B", start, as_text(ours.substr(start, shown)),
                     as_text(theirs.substr(start, shown)));
}

// Empty if B gives A's text for each conversation that A accepts.
std::string difference_in_rendering(const Json& a, const Json& b) {
  if (a == b) return "";
  const Json both = Json::parse(run_python({.module = "chat_templates",
                                            .arguments = {},
                                            .input = as_text(Json::array({a, b})),
                                            .result = "rendering",
                                            .packages = "transformers jinja2",
                                            .limit = std::chrono::minutes(2)}));
  const Json& ours = both.at(0);
  if (std::ranges::all_of(ours, [](const Json& one) { return one.contains("error"); }))
    throw Error("A's fails with {}", as_text(ours.at(0)["error"]));
  for (size_t i = 0; i < ours.size(); ++i) {
    if (ours[i].contains("error") || ours[i] == both.at(1).at(i)) continue;
    return fmt::format("with {}, {}", field<std::string>(ours[i], "name"),
                       how_renderings_differ(ours[i], both[1][i]));
  }
  return "";
}

}  // namespace

void compare_chats(const ChatSettings& a, const ChatSettings& b, ModelComparison& comparison) {
  compare_stop_ids(a, b, comparison);
  std::map<std::string, std::string> all = a.templates;
  all.insert(b.templates.begin(), b.templates.end());
  for (const auto& [name, text] : all) {
    const std::string title =
        name == "default" ? "chat template" : fmt::format("chat template '{}'", name);
    const auto differs = [&](const char* reason, const std::string& detail) {
      if (!detail.empty()) comparison.differences.push_back({"vocabulary", title, reason, detail});
    };
    try {
      if (!b.templates.contains(name)) {
        differs("missing", "A has one");
      } else if (!a.templates.contains(name)) {
        differs("unexpected", "A has none");
      } else {
        differs("", difference_in_rendering(job_of(a, name), job_of(b, name)));
      }
    } catch (const Error& error) {
      comparison.gaps.push_back(fmt::format("the {} was not compared: {}", title, error.what()));
    }
  }
}

}  // namespace lockstep
