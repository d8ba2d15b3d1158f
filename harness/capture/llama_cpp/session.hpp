#pragma once

#include <exception>
#include <memory>

#include "harness/capture/llama_cpp/recorder.hpp"
#include "harness/capture/llama_cpp/steps.hpp"

namespace lockstep {

// llama.cpp with a model and an input, which it can run again and again.
class Session {
 public:
  explicit Session(const Arguments& arguments);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;

  // From an empty cache. Returns the logits of each step's last row.
  std::vector<float> run(const Steps& fed, Recorder& recorder);
  std::string setting(const std::string& key) const;  // empty if the model lacks it

  ggml_backend_dev_t device = nullptr;  // none for the CPU alone
  std::unique_ptr<llama_model, void (*)(llama_model*)> model{nullptr, llama_model_free};
  Steps steps;
  llama_context_params params = {};

 private:
  static bool callback(ggml_tensor* node, bool asks, void* session);

  std::unique_ptr<llama_context, void (*)(llama_context*)> context_{nullptr, llama_free};
  Recorder* recorder_ = nullptr;
  std::exception_ptr failure_;  // which must not pass through llama.cpp
};

}  // namespace lockstep
