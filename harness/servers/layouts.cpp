#include "harness/servers/layouts.hpp"

#include "harness/servers/http.hpp"

namespace lockstep::servers {
namespace {

template <typename Value>
std::optional<Value> optional_at(const Json& json, const char* name,
                                 std::initializer_list<const char*> pointers) {
  const Json& value = first_at(json, pointers);
  return value.is_null() ? std::nullopt : std::optional(field<Value>({{name, value}}, name));
}

const Json& as_list(const Json& json) {
  if (!json.is_array() && !json.is_null()) throw Error("its logprobs are no list");
  return json;
}

double logprob_of(const Json& value) {
  if (value == "NaN") return NAN;
  if (!value.is_number())
    throw Error("a logprob is {}",
                value.is_null() ? "null, as some servers write NaN" : "no number");
  return value.get<double>();
}

// vLLM can put an id in place of the text.
Entry entry_named(const std::string& text, const Json& logprob) {
  constexpr std::string_view mark = "token_id:";
  Entry entry{{}, text, logprob_of(logprob)};
  if (text.starts_with(mark) && text.size() > mark.size() && text.size() < mark.size() + 10 &&
      text.find_first_not_of("0123456789", mark.size()) == std::string::npos)
    entry.id = static_cast<Token>(parse_count(text.substr(mark.size()), "an id"));
  return entry;
}

// OpenAI's chat, llama-server, Ollama and mlx-lm.
Entry entry_in_object(const Json& json) {
  Entry entry = entry_named(field<std::string>(json, "token", ""), first_at(json, {"/logprob"}));
  if (has_field(json, "id")) entry.id = field<Token>(json, "id");
  if (const auto bytes = field(json, "bytes", std::vector<uint8_t>()); !bytes.empty())
    entry.text.assign(bytes.begin(), bytes.end());
  return entry;
}

// SGLang has [logprob, id, text].
Entry entry_in_triple(const Json& json) {
  const auto id = optional_at<Token>(json, "id", {"/1"});
  if (!id) throw Error("a logprob has no id");
  return {id, "", logprob_of(first_at(json, {"/0"}))};
}

// JSON has no minus infinity, so some servers write null for a token that they have ruled out.
std::vector<Entry> top_of(const Json& list, Entry (*read)(const Json&)) {
  std::vector<Entry> top;
  for (const Json& one : as_list(list)) {
    const bool is_masked =
        !top.empty() && one.is_structured() && first_at(one, {"/logprob", "/0"}).is_null();
    if (!is_masked) top.push_back(read(one));
  }
  return top;
}

// OpenAI's older layout has a list for each field, and the likeliest tokens as objects.
std::vector<Position> positions_in_columns(const Json& columns) {
  const auto tokens = field<std::vector<std::string>>(columns, "tokens");
  const Json& logprobs = as_list(first_at(columns, {"/token_logprobs"}));
  const Json& tops = as_list(first_at(columns, {"/top_logprobs"}));
  if (logprobs.size() != tokens.size() || (!tops.empty() && tops.size() != tokens.size()))
    throw Error("its lists of tokens and logprobs differ in length");
  std::vector<Position> positions;
  for (size_t i = 0; i < tokens.size(); ++i) {
    positions.push_back({entry_named(tokens[i], logprobs[i]), {}, true});
    if (tops.empty() || tops[i].is_null()) continue;
    if (!tops[i].is_object()) throw Error("its top_logprobs are no objects");
    for (const auto& [text, logprob] : tops[i].items())
      positions.back().top.push_back(entry_named(text, logprob));
  }
  return positions;
}

std::vector<Position> positions_in(const Json& choice) {
  if (!first_at(choice, {"/logprobs/tokens"}).is_null())
    return positions_in_columns(choice["logprobs"]);
  std::vector<Position> positions;
  const Json& tops = as_list(first_at(choice, {"/meta_info/output_top_logprobs"}));
  for (const Json& one : as_list(first_at(choice, {"/meta_info/output_token_logprobs"}))) {
    positions.push_back({entry_in_triple(one),
                         top_of(positions.size() < tops.size() ? tops[positions.size()] : Json(),
                                entry_in_triple)});
  }
  const Json& list =
      first_at(choice, {"/logprobs/content", "/completion_probabilities", "/logprobs"});
  for (const Json& one : list.is_object() ? Json() : as_list(list))
    positions.push_back(
        {entry_in_object(one), top_of(first_at(one, {"/top_logprobs"}), entry_in_object)});
  return positions;
}

}  // namespace

Layout read_layout(const Json& reply) {
  const Json& choice = first_at(reply, {"/choices/0", ""});
  Layout layout{
      positions_in(choice),
      optional_at<std::vector<Token>>(choice, "ids", {"/token_ids", "/tokens", "/output_ids"}),
      optional_at<std::string>(choice, "text",
                               {"/text", "/content", "/response", "/message/content"}),
      optional_at<size_t>(reply, "count",
                          {"/usage/completion_tokens", "/eval_count", "/tokens_predicted"}),
      optional_at<size_t>(reply, "count",
                          {"/usage/prompt_tokens", "/prompt_eval_count", "/tokens_evaluated",
                           "/meta_info/prompt_tokens"}),
      optional_at<std::string>(
          choice, "finish_reason",
          {"/finish_reason", "/stop_type", "/done_reason", "/meta_info/finish_reason/type"})
          .value_or(""),
      optional_at<std::string>(reply, "system_fingerprint", {"/system_fingerprint"}).value_or("")};
  if (layout.ids && layout.ids->empty()) layout.ids.reset();
  // A model's thoughts are taken out of its text.
  if (!first_at(choice, {"/message/reasoning", "/message/reasoning_content"}).is_null())
    layout.text.reset();
  return layout;
}

}  // namespace lockstep::servers
