// Replies as JSON Lines.

#include <cerrno>
#include <cstring>

#include "base/json_file.hpp"
#include "base/progress.hpp"
#include "harness/trace/replies.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";
// What Lockstep adds to the lines that it saves stays under one key, apart from the user's own.
constexpr const char* own_key = "lockstep";
constexpr auto saved_attributes =
    std::to_array<TraceAttribute>({{"engine", &TraceInfo::engine},
                                   {"precision", &TraceInfo::precision},
                                   {"kv", &TraceInfo::kv},
                                   {"numerics", &TraceInfo::numerics}});

double logprob_in(const Json& value, const char* key) {
  if (value == "NaN") return NAN;
  if (!value.is_number())
    throw Error("'{}' holds {} where a number is needed", key, value.type_name());
  return value.get<double>();
}

Json list_for_each_output(const Json& line, const char* key, size_t outputs) {
  Json list = field<Json>(line, key);
  if (!list.is_array()) throw Error("'{}' must be a list", key);
  if (list.size() != outputs)
    throw Error("'{}' has {} entries for {} output ids", key, list.size(), outputs);
  return list;
}

std::vector<Logprob> top_in(const Json& entry) {
  if (!entry.is_null() && !entry.is_object())
    throw Error("each entry of 'top_logprobs' must be an object from ids to logprobs");
  std::vector<Logprob> top;
  for (const auto& [id, value] : entry.items()) {
    top.push_back({static_cast<Token>(parse_count(id, "a key in 'top_logprobs'")),
                   logprob_in(value, "top_logprobs")});
    if (top.back().value <= masked_logprob) top.pop_back();
  }
  return top;
}

Reply reply_in(const Json& line) {
  Reply reply{field<std::vector<Token>>(line, "prompt_ids"), {}, field(line, "temperature", 1.0)};
  if (!(reply.temperature >= 0 && reply.temperature < 1e6))
    throw Error("'temperature' is {}", reply.temperature);
  if (reply.temperature == 0) reply.temperature = 1;  // a greedy sampler divides by nothing
  const auto ids = field<std::vector<Token>>(line, "output_ids");
  const Json logprobs = list_for_each_output(line, "logprobs", ids.size());
  const bool has_top = has_field(line, "top_logprobs") && !line["top_logprobs"].empty();
  const Json tops = has_top ? list_for_each_output(line, "top_logprobs", ids.size()) : Json();
  for (size_t i = 0; i < ids.size(); ++i) {
    reply.output.push_back({{ids[i], logprob_in(logprobs[i], "logprobs")},
                            has_top ? top_in(tops[i]) : std::vector<Logprob>()});
  }
  reply.condition = field<std::string>(field(line, own_key, Json::object()), "condition", "");
  return reply;
}

// Calls take(number, JSON) for each line that is not blank, until that returns false.
void for_each_line(const fs::path& path, const std::function<bool(size_t, const Json&)>& take) {
  constexpr std::streamsize longest_line = 64 << 20;
  std::ifstream file(path, std::ios::binary);
  if (!file) throw Error("cannot open it: {}", std::strerror(errno));
  if (!fs::is_regular_file(path)) throw Error("it is read twice, so it must be a plain file");
  const auto buffer = std::make_unique_for_overwrite<char[]>(longest_line);
  bool goes_on = true;
  for (size_t number = 1; goes_on && !file.eof(); ++number) {
    throw_if_interrupted();
    concerning(fmt::format("line {}", number), [&] {
      if (file.getline(buffer.get(), longest_line).fail() && !file.eof())
        throw Error("it is longer than the limit of {} bytes", longest_line);
      std::string_view text(buffer.get(),
                            static_cast<size_t>(file.gcount()) - (file.eof() ? 0 : 1));
      if (text.starts_with(byte_order_mark)) text.remove_prefix(byte_order_mark.size());
      if (text.find('\0') != std::string_view::npos) throw Error("this is not UTF-8 text");
      const auto words = split(text.substr(0, 80), " \t\r");
      if (words.empty() && text.find_first_not_of(" \t\r") == std::string_view::npos) return;
      if (!words.empty() && (words[0].starts_with('[') || (words.size() == 1 && words[0] == "{")))
        throw Error("each reply must be one JSON object on a line of its own, as `jq -c` writes");
      goes_on = take(number, parse_python_json(text));
    });
  }
}

// JSON has no NaN, and Python's spelling of it is the usual one in such files.
std::string spelt(double logprob) {
  return std::isnan(logprob) ? "NaN" : fmt::format("{}", logprob);
}

}  // namespace

bool is_file_of_replies(const fs::path& path) {
  if (path.extension() == ".jsonl") return true;
  if (!fs::is_regular_file(path)) return false;
  const MappedFile file(path);
  const size_t start = file.text().find_first_not_of(std::string(byte_order_mark) + " \t\r\n[");
  return start != std::string_view::npos && file.text()[start] == '{';
}

std::unique_ptr<Trace> open_replies(const fs::path& file, size_t vocab) {
  const auto source = [file](const std::function<void(Reply)>& take) {
    for_each_line(file, [&](size_t number, const Json& line) {
      Reply reply = reply_in(line);
      reply.number = number;
      if (!reply.output.empty()) take(std::move(reply));
      return true;
    });
  };
  return concerning(fmt::format("replies '{}'", file.string()), [&] {
    auto trace = trace_of_replies(file.string(), source, vocab);
    for_each_line(file, [&](size_t, const Json& line) {
      for (const auto& [name, member] : saved_attributes)
        trace->info.*member = field<std::string>(field(line, own_key, Json::object()), name, "");
      return false;
    });
    return trace;
  });
}

void write_replies(const Trace& trace, const fs::path& file) {
  Json own;
  for (const auto& [name, member] : saved_attributes) own[name] = trace.info.*member;
  write_file(file, [&](std::ostream& out) {
    trace.replies->for_each([&](const Reply& reply) {
      std::vector<Token> ids;
      std::vector<std::string> logprobs;
      std::vector<std::string> tops;
      for (const OutputToken& token : reply.output) {
        ids.push_back(token.chosen.id);
        logprobs.push_back(spelt(token.chosen.value));
        std::vector<std::string> top;
        top.reserve(token.top.size());
        for (const auto& [id, value] : token.top)
          top.push_back(fmt::format(R"("{}":{})", id, spelt(value)));
        tops.push_back(fmt::format("{{{}}}", fmt::join(top, ",")));
      }
      own["condition"] = reply.condition;
      out << fmt::format(R"({{"prompt_ids":[{}],"output_ids":[{}],"logprobs":[{}],)"
                         R"("top_logprobs":[{}],"temperature":{},"{}":{}}})",
                         fmt::join(reply.prompt, ","), fmt::join(ids, ","),
                         fmt::join(logprobs, ","), fmt::join(tops, ","), reply.temperature, own_key,
                         as_text(own))
          << '\n';
    });
  });
}

}  // namespace lockstep
