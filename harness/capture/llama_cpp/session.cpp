#include "harness/capture/llama_cpp/session.hpp"

#include <algorithm>
#include <array>
#include <thread>

namespace lockstep {
namespace {

ggml_backend_dev_t device_named(const std::string& name) {
  if (name == "cpu" || name == "CPU") return nullptr;
  std::string names = "cpu";
  for (size_t index = 0; index < ggml_backend_dev_count(); ++index) {
    ggml_backend_dev_t device = ggml_backend_dev_get(index);
    const auto type = ggml_backend_dev_type(device);
    if (type == GGML_BACKEND_DEVICE_TYPE_CPU || type == GGML_BACKEND_DEVICE_TYPE_ACCEL) continue;
    if (name == "gpu" || name == ggml_backend_dev_name(device)) return device;
    names.append(", ").append(ggml_backend_dev_name(device));
  }
  throw std::runtime_error("there is no device '" + name + "'; this llama.cpp has " + names);
}

llama_context_params context_of(const Arguments& arguments, const Steps& steps) {
  const std::map<std::string, ggml_type> caches = {{"f32", GGML_TYPE_F32},
                                                   {"f16", GGML_TYPE_F16},
                                                   {"bf16", GGML_TYPE_BF16},
                                                   {"q8_0", GGML_TYPE_Q8_0},
                                                   {"q4_0", GGML_TYPE_Q4_0}};
  if (!caches.contains(arguments["kv"]))
    throw std::runtime_error("--kv must be f32, f16, bf16, q8_0 or q4_0");
  const std::string& flash = arguments["flash-attn"];
  if (flash != "on" && flash != "off") throw std::runtime_error("--flash-attn must be on or off");
  llama_context_params params = llama_context_default_params();
  params.n_ctx = 0;
  size_t largest_step = count_sequences(steps);
  for (const Step& step : steps) {
    params.n_ctx += static_cast<uint32_t>(step.tokens.size());
    largest_step = std::max(largest_step, step.tokens.size());
  }
  params.n_seq_max = static_cast<uint32_t>(count_sequences(steps));
  params.kv_unified = true;  // so that a call's rows stay in their order
  params.n_batch = params.n_ubatch =
      static_cast<uint32_t>(largest_step);  // one graph for each call
  params.n_threads = params.n_threads_batch =
      arguments.named.contains("threads")
          ? numbers_in(arguments["threads"], "--threads").front()
          : static_cast<int32_t>(std::thread::hardware_concurrency());
  params.flash_attn_type =
      flash == "on" ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
  params.type_v = params.type_k = caches.at(arguments["kv"]);
  // Only flash attention can read quantised values.
  if (flash == "off" && ggml_is_quantized(params.type_v)) params.type_v = GGML_TYPE_F16;
  params.swa_full = true;     // so that a cache slot is a position
  params.op_offload = false;  // so that an op runs where its weights are
  return params;
}

// Unless every row's logits are wanted, the last layer drops the other rows.
bool feed(llama_context* context, const Step& step, std::vector<int32_t>& lengths) {
  std::vector<int32_t> positions(step.tokens.size());
  for (size_t row = 0; row < positions.size(); ++row)
    positions[row] = lengths[static_cast<size_t>(step.sequences[row])]++;
#ifdef LOCKSTEP_LLAMA_HAS_BATCH_EXT
  const std::unique_ptr<llama_batch_ext, void (*)(llama_batch_ext*)> batch(
      llama_batch_ext_init(context), llama_batch_ext_free);
  for (size_t i = 0; i < positions.size(); ++i) {
    const int32_t row = llama_batch_ext_add_token(batch.get(), step.sequences[i], step.tokens[i]);
    if (row < 0 || !llama_batch_ext_set_pos(batch.get(), row, &positions[i]) ||
        !llama_batch_ext_set_output_logits(batch.get(), row, true))
      return false;
  }
  return llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch.get()) == 0;
#else
  Step own = step;  // llama.cpp takes no constant arrays
  std::vector<int8_t> wants_logits(positions.size(), 1);
  std::vector<int32_t> counts(positions.size(), 1);
  std::vector<int32_t*> sequences(positions.size());
  for (size_t row = 0; row < positions.size(); ++row) sequences[row] = &own.sequences[row];
  llama_batch batch =
      llama_batch_get_one(own.tokens.data(), static_cast<int32_t>(positions.size()));
  batch.pos = positions.data();
  batch.n_seq_id = counts.data();
  batch.seq_id = sequences.data();
  batch.logits = wants_logits.data();
  return llama_decode(context, batch) == 0;
#endif
}

void change_cache(llama_memory_t cache, const Step& step, std::vector<int32_t>& lengths) {
  for (std::span fork(step.forks); !fork.empty(); fork = fork.subspan(3)) {
    llama_memory_seq_cp(cache, fork[1], fork[0], 0, fork[2]);
    lengths.at(static_cast<size_t>(fork[0])) = fork[2];
  }
  for (std::span rewind(step.rewinds); !rewind.empty(); rewind = rewind.subspan(2)) {
    lengths.at(static_cast<size_t>(rewind[0])) = rewind[1];
    if (!llama_memory_seq_rm(cache, rewind[0], rewind[1], -1))
      throw std::runtime_error("llama.cpp cannot take tokens back from this model's cache");
  }
}

}  // namespace

Session::Session(const Arguments& arguments) {
  llama_log_set(
      [](ggml_log_level level, const char* text, void*) {
        if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
      },
      nullptr);
  ggml_backend_load_all();
  const bool wants_any_gpu = arguments.has("gpu-layers") && !arguments.has("device");
  device = device_named(arguments.has("device") ? arguments["device"]
                        : wants_any_gpu         ? "gpu"
                                                : "cpu");
  std::array<ggml_backend_dev_t, 2> devices{device, nullptr};
  llama_model_params settings = llama_model_default_params();
  settings.devices = devices.data();
  if (arguments.has("gpu-layers"))
    settings.n_gpu_layers = numbers_in(arguments["gpu-layers"], "--gpu-layers").front();
  if (device == nullptr) settings.n_gpu_layers = 0;
  settings.kv_overrides = arguments.overrides.data();
  model.reset(llama_model_load_from_file(arguments["model"].c_str(), settings));
  if (!model) throw std::runtime_error("llama.cpp cannot load the model");
  if (llama_model_has_encoder(model.get()) || llama_model_is_diffusion(model.get()))
    throw std::runtime_error("the model is no causal language model");
  steps = steps_of(arguments, llama_model_get_vocab(model.get()));

  params = context_of(arguments, steps);
  params.offload_kqv = device != nullptr;
  params.cb_eval = callback;
  params.cb_eval_user_data = this;
  context_.reset(llama_init_from_model(model.get(), params));
  if (!context_) throw std::runtime_error("llama.cpp cannot make a context with these options");
  if (llama_get_memory(context_.get()) == nullptr)
    throw std::runtime_error("the model is no causal language model");
}

std::string Session::setting(const std::string& key) const {
  std::array<char, 128> text{};
  llama_model_meta_val_str(model.get(), key.c_str(), text.data(), text.size());
  return text.data();
}

bool Session::callback(ggml_tensor* node, bool asks, void* session) {
  auto& self = *static_cast<Session*>(session);
  if (self.recorder_ == nullptr || self.failure_) return false;
  try {
    if (asks) return self.recorder_->wants(*node);
    self.recorder_->take(*node);
  } catch (const std::exception&) {
    self.failure_ = std::current_exception();
  }
  return !self.failure_;
}

std::vector<float> Session::run(const Steps& fed, Recorder& recorder) {
  const auto vocab = static_cast<size_t>(llama_vocab_n_tokens(llama_model_get_vocab(model.get())));
  llama_memory_clear(llama_get_memory(context_.get()), true);
  recorder_ = &recorder;
  std::vector<float> last_rows;
  std::vector<int32_t> lengths(count_sequences(fed));
  for (const Step& step : fed) {
    change_cache(llama_get_memory(context_.get()), step, lengths);
    recorder.start_step(step.tokens);
    recorder.write_integers("sequences",
                            lengths.size() > 1 ? step.sequences : std::vector<int32_t>());
    recorder.write_integers("fork", step.forks);
    recorder.write_integers("rewind", step.rewinds);
    const bool has_run = feed(context_.get(), step, lengths);
    if (failure_) std::rethrow_exception(failure_);
    const float* first = has_run ? llama_get_logits(context_.get()) : nullptr;
    if (first == nullptr) throw std::runtime_error("llama.cpp gives no logits for these tokens");
    const std::span logits(first, step.tokens.size() * vocab);
    recorder.finish_step(logits);
    std::ranges::copy(logits.last(vocab), std::back_inserter(last_rows));
  }
  recorder_ = nullptr;
  return last_rows;
}

}  // namespace lockstep
