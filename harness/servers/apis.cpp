#include "harness/servers/apis.hpp"

namespace lockstep::servers {
namespace {

using enum Api::Takes;

// A bias is safe on every server, where a grammar can abort one.
Json with_bias(Json body, const Question& question) {
  if (question.forced) body["logit_bias"][std::to_string(*question.forced)] = 100;
  return body;
}

Json for_openai(const Question& question, const Json& more) {
  Json body = {
      {"max_tokens", question.tokens}, {"temperature", 1}, {"top_p", 1}, {"seed", question.seed}};
  body.update(more);
  return with_bias(std::move(body), question);
}

// With a seed, it would not put several requests in one batch.
Json for_mlx(const Question& question, size_t top, Json body) {
  body.update({{"max_tokens", question.tokens},
               {"temperature", 0.0},
               {"logprobs", true},
               {"top_logprobs", top}});
  return with_bias(std::move(body), question);
}

}  // namespace

const Api llama_server_api{.path = "/completion",
                           .takes = Ids,
                           .longest_top = 20,
                           .body =
                               [](const Question& question, size_t top) {
                                 Json body = {
                                     {"prompt", question.ids}, {"n_predict", question.tokens},
                                     {"n_probs", top},         {"return_tokens", true},
                                     {"temperature", 1},       {"seed", question.seed}};
                                 // It fails a reply that is not UTF-8, as a broken model's often
                                 // is. Its logprobs are taken
                                 // before any bias.
                                 for (const Token id : question.parts_of_characters)
                                   body["logit_bias"].push_back({id, false});
                                 if (question.forced)
                                   body["logit_bias"].push_back({*question.forced, 100});
                                 return body;
                               },
                           .gives_stop_token = true};

// A seed takes a kernel that not every build has, and its lack ends the server.
const Api sglang_api{
    .path = "/generate",
    .takes = Ids,
    .longest_top = 20,
    .body =
        [](const Question& question, size_t top) {
          return Json{
              {"input_ids", question.ids},
              {"return_logprob", true},
              {"top_logprobs_num", top},
              {"sampling_params",
               with_bias({{"max_new_tokens", question.tokens}, {"temperature", 1}}, question)}};
        },
    .gives_stop_token = true};

const Api vllm_api{.path = "/v1/completions",
                   .takes = Ids,
                   .longest_top = 20,
                   .body =
                       [](const Question& question, size_t top) {
                         return for_openai(question, {{"prompt", question.ids},
                                                      {"logprobs", top},
                                                      {"return_token_ids", true},
                                                      {"return_tokens_as_token_ids", true}});
                       },
                   .gives_stop_token = true};

const Api ollama_api{
    .path = "/api/generate",
    .takes = Text,
    .longest_top = 20,
    .body =
        [](const Question& question, size_t top) {
          return Json{
              {"prompt", question.text},
              {"raw", true},
              {"stream", false},
              {"logprobs", true},
              {"top_logprobs", top},
              {"options",
               {{"num_predict", question.tokens}, {"temperature", 1}, {"seed", question.seed}}}};
        },
    .can_force = false};

const Api mlx_api{.path = "/v1/completions",
                  .takes = Text,
                  .longest_top = 11,
                  .body =
                      [](const Question& question, size_t top) {
                        return for_mlx(question, top, {{"prompt", question.text}});
                      },
                  .is_greedy = true};

const Api mlx_chat_api{.path = "/v1/chat/completions",
                       .takes = Chat,
                       .longest_top = 11,
                       .body =
                           [](const Question& question, size_t top) {
                             return for_mlx(question, top, {{"messages", question.messages}});
                           },
                       .is_greedy = true};

const Api openai_ids_api{
    .path = "/v1/completions",
    .takes = Ids,
    .longest_top = 20,
    .body = [](const Question& question, size_t top) {
      return for_openai(question, {{"prompt", question.ids}, {"logprobs", top}});
    }};

const Api openai_text_api{
    .path = "/v1/completions",
    .takes = Text,
    .longest_top = 20,
    .body = [](const Question& question, size_t top) {
      return for_openai(question, {{"prompt", question.text}, {"logprobs", top}});
    }};

const Api openai_chat_api{
    .path = "/v1/chat/completions",
    .takes = Chat,
    .longest_top = 20,
    .body = [](const Question& question, size_t top) {
      return for_openai(
          question, {{"messages", question.messages}, {"logprobs", true}, {"top_logprobs", top}});
    }};

}  // namespace lockstep::servers
