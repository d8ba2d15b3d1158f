#include "harness/servers/http.hpp"

#include <curl/curl.h>

#include <cstring>
#include <mutex>
#include <thread>

#include "base/progress.hpp"

namespace lockstep::servers {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr size_t most_requests = 100;
constexpr size_t most_reply_bytes = size_t{16} << 20;
constexpr int most_tries = 5;
constexpr auto longest_pause = 120s;

using Url = std::unique_ptr<CURLU, decltype(&curl_url_cleanup)>;

std::string part_of(const Url& url, CURLUPart part) {
  char* text = nullptr;
  curl_url_get(url.get(), part, &text, 0);
  const std::unique_ptr<char, decltype(&curl_free)> owned(text, curl_free);
  return text != nullptr ? text : "";
}

// The message does not repeat the URL, which may hold a secret.
Url parse_url(const std::string& text) {
  Url url(curl_url(), curl_url_cleanup);
  if (curl_url_set(url.get(), CURLUPART_URL, text.c_str(), CURLU_GUESS_SCHEME) != CURLUE_OK ||
      !part_of(url, CURLUPART_SCHEME).starts_with("http"))
    throw Error("a server's URL must be like http://127.0.0.1:8080 or https://HOST/v1");
  for (const CURLUPart part : {CURLUPART_USER, CURLUPART_PASSWORD, CURLUPART_QUERY}) {
    if (!part_of(url, part).empty())
      throw Error("a server's URL cannot hold a login or a query; a key goes in LOCKSTEP_API_KEY");
  }
  curl_url_set(url.get(), CURLUPART_FRAGMENT, nullptr, 0);
  return url;
}

std::string key_from_environment() {
  const char* given = std::getenv("LOCKSTEP_API_KEY");
  // A key that was read from a file may end in a line break.
  const auto lines = split(given != nullptr ? given : "", "\r\n");
  if (lines.size() > 1) throw Error("LOCKSTEP_API_KEY has more than one line");
  return lines.empty() ? "" : std::string(lines[0]);
}

size_t take_bytes(char* bytes, size_t /*one*/, size_t count, void* reply) {
  std::string& body = static_cast<HttpReply*>(reply)->body;
  if (body.size() + count > most_reply_bytes) return 0;
  body.append(bytes, count);
  return count;
}

size_t take_header(char* bytes, size_t /*one*/, size_t count, void* reply) {
  constexpr std::string_view name = "server: ";
  if (count > name.size() && strncasecmp(bytes, name.data(), name.size()) == 0)
    static_cast<HttpReply*>(reply)->software.assign(bytes + name.size(), count - name.size());
  return count;
}

int stop_if_interrupted(void* /*unused*/, curl_off_t /*to_get*/, curl_off_t /*got*/,
                        curl_off_t /*to_send*/, curl_off_t /*sent*/) {
  return is_interrupted() ? 1 : 0;
}

void require_whole(CURLcode result, std::chrono::seconds limit) {
  throw_if_interrupted();
  switch (result) {
    case CURLE_OK: return;
    case CURLE_WRITE_ERROR:
    case CURLE_FILESIZE_EXCEEDED:
      throw Error("the reply is larger than the limit of {} MiB", most_reply_bytes >> 20);
    case CURLE_OPERATION_TIMEDOUT:
      throw Error("no whole reply came within {} s; --timeout gives it longer", limit.count());
    case CURLE_PARTIAL_FILE:
    case CURLE_RECV_ERROR: throw Error("the reply was cut off");
    case CURLE_GOT_NOTHING: throw Error("the server closed the connection with an empty reply");
    case CURLE_COULDNT_CONNECT: throw Error("cannot connect to it; is it running?");
    default: throw Error("{}", curl_easy_strerror(result));
  }
}

}  // namespace

Http::Http(const std::string& url, std::chrono::seconds limit)
    : key_(key_from_environment()), limit_(std::max(limit, 1s)) {
  static std::once_flag once;
  std::call_once(once, curl_global_init, CURL_GLOBAL_DEFAULT);
  const Url parsed = parse_url(url);
  root_ = part_of(parsed, CURLUPART_URL);
  for (const std::string_view ending : {"/", "/completions", "/chat", "/v1"}) {
    if (root_.ends_with(ending) && !root_.ends_with(fmt::format(":/{}", ending)))
      root_.resize(root_.size() - ending.size());
  }
  const std::string host = part_of(parsed, CURLUPART_HOST);
  is_loopback_ =
      host == "localhost" || host == "[::1]" || host == "0.0.0.0" ||
      (host.starts_with("127.") && host.find_first_not_of("0123456789.") == std::string::npos);
}

HttpReply Http::exchange(const std::string& path, const Json& body,
                         std::chrono::seconds limit) const {
  const std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> handle(curl_easy_init(),
                                                                   curl_easy_cleanup);
  const std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers(
      curl_slist_append(nullptr, "Content-Type: application/json"), curl_slist_free_all);
  if (!handle || !headers) throw std::bad_alloc();
  if (!key_.empty()) curl_slist_append(headers.get(), ("Authorization: Bearer " + key_).c_str());
  const auto set = [&](CURLoption option, auto value) {
    curl_easy_setopt(handle.get(), option, value);
  };
  HttpReply reply;
  const std::string text = body.is_null() ? "" : as_text(body);
  set(CURLOPT_URL, (root_ + path).c_str());
  set(CURLOPT_HTTPHEADER, headers.get());
  set(CURLOPT_USERAGENT, "lockstep");
  if (!text.empty()) set(CURLOPT_POSTFIELDS, text.c_str());
  // A proxy could read the key in plain HTTP. Redirects are not followed either.
  if (is_loopback_ || !root_.starts_with("https:")) set(CURLOPT_PROXY, "");
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_TIMEOUT_MS,
      static_cast<long>(
          std::chrono::milliseconds(std::min<std::chrono::seconds>(limit, 24h)).count()));
  set(CURLOPT_MAXFILESIZE, static_cast<long>(most_reply_bytes));
  set(CURLOPT_WRITEFUNCTION, take_bytes);
  set(CURLOPT_WRITEDATA, &reply);
  set(CURLOPT_HEADERFUNCTION, take_header);
  set(CURLOPT_HEADERDATA, &reply);
  set(CURLOPT_XFERINFOFUNCTION, stop_if_interrupted);
  set(CURLOPT_NOPROGRESS, 0L);
  require_whole(curl_easy_perform(handle.get()), limit);
  curl_off_t pause = 0;
  curl_easy_getinfo(handle.get(), CURLINFO_RESPONSE_CODE, &reply.status);
  curl_easy_getinfo(handle.get(), CURLINFO_RETRY_AFTER, &pause);
  reply.retry_after = std::chrono::seconds(pause);
  return reply;
}

HttpReply Http::send(const std::string& path, const Json& body) {
  return concerning(path, [&] {
    for (int tries = 1;; ++tries) {
      while (Clock::now() < quiet_until_.load() && !is_interrupted())
        std::this_thread::sleep_for(20ms);
      if (++requests_ > most_requests)
        throw Error("the limit of {} requests is reached", most_requests);
      HttpReply reply = exchange(path, body, limit_);
      if (reply.status != 429 && reply.status != 503) return reply;
      if (tries == most_tries)
        throw Error("it was busy {} times, with {}", tries, refusal_in(reply));
      const auto pause = reply.retry_after > 0s ? reply.retry_after : 1s * (1 << (tries - 1));
      if (pause > std::min(limit_, longest_pause))
        throw Error("it is busy, and asks to wait {} s, with {}", pause.count(), refusal_in(reply));
      quiet_until_ = std::max<Clock::time_point>(quiet_until_, Clock::now() + pause);
    }
  });
}

Json Http::object_at(const std::string& path, const Json& body) {
  const HttpReply reply = send(path, body);
  try {
    return reply.is_ok() ? parse_json_object(reply.body) : Json::object();
  } catch (const Error&) {
    return Json::object();  // many servers give a page for any path
  }
}

bool Http::is_up() const {
  try {
    return exchange("/v1/models", {}, 5s).status != 503;
  } catch (const Error&) {
    throw_if_interrupted();
    return false;
  }
}

std::string Http::quoted(std::string_view words) const {
  constexpr size_t longest = 240;
  std::string text(words);
  // A server may echo the key within JSON. It is hidden before the text is cut.
  const std::string in_json = as_text(key_);
  for (const std::string& key :
       {key_, in_json.substr(1, in_json.size() - 2), replace_all(key_, "/", "\\/")}) {
    if (!key.empty()) text = replace_all(text, key, "***");
  }
  text = fmt::format("{}", fmt::join(split(text, " \t\r\n"), " "));
  return text.size() > longest ? text.substr(0, longest) + "..." : text;
}

std::string Http::refusal_in(const HttpReply& reply) const {
  if (reply.status / 100 == 3)
    return fmt::format("status {}, a redirect, which is not followed; give the final URL",
                       reply.status);
  // Some servers quote a part of a key that they refuse.
  if (reply.status == 401 || reply.status == 403)
    return fmt::format("status {}: {}", reply.status,
                       key_.empty() ? "it wants a key, in LOCKSTEP_API_KEY"
                                    : "it refuses the key in LOCKSTEP_API_KEY");
  return fmt::format("status {}: {}", reply.status, quoted(reply.body));
}

const Json& first_at(const Json& json, std::initializer_list<const char*> pointers) {
  static const Json nothing;
  for (const char* text : pointers) {
    if (const Json::json_pointer pointer(text); json.contains(pointer) && !json[pointer].is_null())
      return json[pointer];
  }
  return nothing;
}

}  // namespace lockstep::servers
