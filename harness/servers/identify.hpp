#pragma once

#include "harness/servers/apis.hpp"
#include "harness/servers/http.hpp"
#include "model/precision.hpp"

namespace lockstep::servers {

// What a server tells of itself. It may leave out any of it.
struct Server {
  std::string engine;            // with its version
  std::string model;             // the name by which requests choose it
  std::vector<const Api*> apis;  // to try, in this order
  const Api* chat_api = &openai_chat_api;
  size_t context = 0;

  bool is_ggml = false;
  bool narrows_f32 = false;  // it runs an f32 model in 16 bits, unless told otherwise
  bool reads_dtype = true;   // from config.json; if not, it computes as the tensors are stored
  std::optional<bool> uses_gpu = {};
  std::optional<Precision> precision = {};
  std::string cache = {};
  std::optional<double> bytes_per_weight = {};
  std::optional<size_t> gguf_file_type = {};
  std::string stop_text = {};  // of a token that ends its replies

  // The prompt that it makes of a text or of a chat: a list of ids, a text, or null if it does not
  // say.
  std::function<Json(const std::string& text)> tokenize = [](const std::string&) { return Json(); };
  std::function<Json(const Json& messages)> render = [](const Json&) { return Json(); };
};

// Of several models, it takes the one named, or else the one that is called as `model` is. The
// result refers to `http`.
Server identify(Http& http, const std::optional<std::string>& served_name,
                const std::filesystem::path& model);

}  // namespace lockstep::servers
