#include "harness/servers/identify.hpp"

#include "base/named.hpp"

namespace lockstep::servers {
namespace {

std::string text_at(const Json& json, std::initializer_list<const char*> pointers) {
  const Json& value = first_at(json, pointers);
  return value.is_string() ? value.get<std::string>() : "";
}

std::optional<size_t> count_at(const Json& json, std::initializer_list<const char*> pointers) {
  const Json& value = first_at(json, pointers);
  return value.is_number_unsigned() ? std::optional(value.get<size_t>()) : std::nullopt;
}

Json with_model(Json body, const std::string& model) {
  if (!model.empty()) body["model"] = model;
  return body;
}

// As vLLM and SGLang spell them.
void take_types(Server& server, const std::string& dtype, const std::string& cache) {
  static constexpr auto dtypes = std::to_array<Choice<Precision>>({{"bfloat16", Precision::Bf16},
                                                                   {"float16", Precision::F16},
                                                                   {"half", Precision::F16},
                                                                   {"float32", Precision::F32},
                                                                   {"float", Precision::F32}});
  if (const auto* known = find_named(dtypes, dtype)) server.precision = known->value;
  if (cache.starts_with("fp8")) server.cache = cache == "fp8_e5m2" ? cache : "fp8";
  server.narrows_f32 = true;
}

void take_tokenize_route(Server& server, Http& http) {
  const auto ids_of = [&http, model = server.model](const Json& body) {
    return first_at(http.object_at("/tokenize", with_model(body, model)), {"/tokens"});
  };
  server.tokenize = [ids_of](const std::string& text) { return ids_of({{"prompt", text}}); };
  server.render = [ids_of](const Json& messages) { return ids_of({{"messages", messages}}); };
}

// Each of these fills `server` in and returns true if it is of that kind. `listed` is the model's
// entry in /v1/models.

bool as_llama_server(Server& server, Http& http, const Json& listed) {
  const Json props = http.object_at("/props");
  if (!props.contains("default_generation_settings") &&
      text_at(listed, {"/owned_by"}) != "llamacpp")
    return false;
  server.engine = "llama-server " + text_at(props, {"/build_info"});
  server.apis.insert(server.apis.begin(), &llama_server_api);
  server.is_ggml = true;
  server.context = count_at(props, {"/default_generation_settings/n_ctx"}).value_or(0);
  server.stop_text = text_at(props, {"/eos_token"});
  if (const auto weights = count_at(listed, {"/meta/n_params"}),
      bytes = count_at(listed, {"/meta/size"});
      weights && bytes)
    server.bytes_per_weight = static_cast<double>(*bytes) / static_cast<double>(*weights);
  server.tokenize = [&http, model = server.model](const std::string& text) {
    return first_at(
        http.object_at("/tokenize", with_model({{"content", text}, {"add_special", true}}, model)),
        {"/tokens"});
  };
  server.render = [&http, model = server.model, tokenize = server.tokenize](const Json& messages) {
    const std::string text =
        text_at(http.object_at("/apply-template", with_model({{"messages", messages}}, model)),
                {"/prompt"});
    return text.empty() ? Json() : tokenize(text);
  };
  return true;
}

bool as_vllm(Server& server, Http& http, const Json& listed) {
  if (text_at(listed, {"/owned_by"}) != "vllm") return false;
  server.engine = "vLLM " + text_at(http.object_at("/version"), {"/version"});
  // Only its metrics tell the type of its cache.
  constexpr std::string_view label = ",cache_dtype=\"";
  const std::string metrics = http.send("/metrics").body;
  const size_t found = metrics.find(label);
  const size_t start = found == std::string::npos ? metrics.size() : found + label.size();
  take_types(server, "", metrics.substr(start, metrics.find('"', start) - start));
  take_tokenize_route(server, http);
  return true;
}

bool as_sglang(Server& server, Http& http, const Json& listed) {
  if (text_at(listed, {"/owned_by"}) != "sglang") return false;
  Json info = http.object_at("/server_info");
  if (info.empty()) info = http.object_at("/get_server_info");
  server.engine = "SGLang " + text_at(info, {"/version"});
  // Its own route takes an adapter by another field.
  if (first_at(listed, {"/parent"}).is_null()) server.apis.insert(server.apis.begin(), &sglang_api);
  if (const auto room = count_at(info, {"/max_req_input_len"})) server.context = *room;
  take_types(server, text_at(info, {"/dtype"}), text_at(info, {"/kv_cache_dtype"}));
  take_tokenize_route(server, http);
  return true;
}

bool as_ollama(Server& server, Http& http, const Json& /*listed*/) {
  const std::string version = text_at(http.object_at("/api/version"), {"/version"});
  if (version.empty()) return false;
  server.engine = "Ollama " + version;
  server.apis = {&ollama_api};
  server.is_ggml = true;
  server.gguf_file_type = count_at(http.object_at("/api/show", with_model({}, server.model)),
                                   {"/model_info/general.file_type"});
  // An empty request loads the model, whose context and place are known only then.
  http.send("/api/generate", with_model({{"stream", false}}, server.model));
  for (const Json& loaded : Json(first_at(http.object_at("/api/ps"), {"/models"}))) {
    if (text_at(loaded, {"/name"}) != server.model) continue;
    server.context = count_at(loaded, {"/context_length"}).value_or(0);
    server.uses_gpu = count_at(loaded, {"/size_vram"}) != 0;
  }
  server.render = [&http, model = server.model](const Json& messages) {
    const Json body = {{"messages", messages},
                       {"stream", false},
                       {"_debug_render_only", true},
                       {"options", {{"num_predict", 1}}}};
    return first_at(http.object_at("/api/chat", with_model(body, model)),
                    {"/_debug_info/rendered_template"});
  };
  return true;
}

// It has no route that names it, but it alone takes `logprobs` for a flag.
bool is_mlx(Http& http, const HttpReply& models) {
  return models.software.starts_with("BaseHTTP") &&
         models.body.find("owned_by") == std::string::npos &&
         http.send("/v1/completions", {{"prompt", "A"}, {"max_tokens", 1}, {"logprobs", 1}})
                 .body.find("must be of type bool") != std::string::npos;
}

Json entry_of_model(const Json& all, const std::optional<std::string>& served_name,
                    const std::filesystem::path& model, const Http& http) {
  std::vector<std::string> names;
  for (const Json& one : all) names.push_back(text_at(one, {"/id"}));
  const std::string given = model.string();
  for (size_t i = 0; i < names.size(); ++i) {
    const bool is_meant =
        served_name ? names[i] == *served_name || names[i] == *served_name + ":latest"
                    : names.size() == 1 || names[i] == given || names[i] == model.filename();
    if (is_meant) return all[i];
  }
  if (names.empty()) return {{"id", served_name.value_or("")}};
  const std::string listed = http.quoted(fmt::format("{}", fmt::join(names, ", ")));
  if (served_name) throw Error("it serves no model '{}', but only {}", *served_name, listed);
  throw Error("it serves {} models, so choose one with --served-name: {}", names.size(), listed);
}

}  // namespace

Server identify(Http& http, const std::optional<std::string>& served_name,
                const std::filesystem::path& model) {
  const HttpReply models = http.send("/v1/models");
  if (models.status / 100 == 3 || models.status == 401) throw Error("{}", http.refusal_in(models));
  // It lists every model on its disk, and loads any that a request names.
  if (is_mlx(http, models))
    return {.engine = "mlx_lm.server",
            .model = served_name.value_or(""),
            .apis = {&mlx_api},
            .chat_api = &mlx_chat_api,
            .reads_dtype = false};

  require_shallow_json(models.body);
  const Json all = first_at(Json::parse(models.body, nullptr, false), {"/data"});
  const Json listed =
      entry_of_model(all.is_array() ? all : Json::array(), served_name, model, http);
  Server server{"an OpenAI-style API",
                text_at(listed, {"/id"}),
                {&vllm_api, &openai_ids_api, &openai_text_api, &openai_chat_api}};
  server.context = count_at(listed, {"/max_model_len"}).value_or(0);
  for (const auto as_kind : {as_vllm, as_sglang, as_llama_server, as_ollama}) {
    if (as_kind(server, http, listed)) break;
  }
  server.engine = http.quoted(server.engine);
  return server;
}

}  // namespace lockstep::servers
