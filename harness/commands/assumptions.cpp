#include "harness/commands/assumptions.hpp"

#include <numeric>

#include "base/named.hpp"
#include "model/gguf_file.hpp"
#include "model/safetensors.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// As its config.json says, or else as its tensors are stored.
Precision type_of_folder(const fs::path& folder, bool reads_dtype) {
  const Json config = read_python_json(folder / "config.json");
  const Json& stated = servers::first_at(
      config, {"/dtype", "/torch_dtype", "/text_config/dtype", "/text_config/torch_dtype"});
  if (reads_dtype && stated.is_string())
    return stated == "float16"   ? Precision::F16
           : stated == "float32" ? Precision::F32
                                 : Precision::Bf16;
  for (const auto& [name, tensor] : read_safetensors_folder(folder).tensors) {
    if (tensor.type_name == "F16" || tensor.type_name == "BF16")
      return tensor.type_name == "F16" ? Precision::F16 : Precision::Bf16;
  }
  return Precision::F32;
}

std::string sign_of_other_weights(const servers::Server& server, const AnyModel& model) {
  if (!server.bytes_per_weight && !server.gguf_file_type) return "";
  TensorStore store;
  if (fs::is_directory(model.path())) {
    store = read_safetensors_folder(model.path());
  } else if (const auto own = read_gguf_parts(model.path(), store).count("general.file_type");
             own && server.gguf_file_type.value_or(*own) != *own) {
    return fmt::format("its GGUF file is of type {} where the model is of type {}",
                       *server.gguf_file_type, *own);
  }
  double weights = 0;
  double bytes = 0;
  for (const auto& [name, tensor] : store.tensors) {
    if (tensor.type == nullptr) return "";
    const size_t count =
        std::reduce(tensor.shape.begin(), tensor.shape.end(), size_t{1}, std::multiplies());
    weights += static_cast<double>(count);
    bytes += static_cast<double>(bytes_for(tensor.type->type, count));
  }
  if (!server.bytes_per_weight || std::abs(*server.bytes_per_weight * weights / bytes - 1) < 0.02)
    return "";
  return fmt::format("it stores {:.1f} bits for each weight where the model has {:.1f}",
                     8 * *server.bytes_per_weight, 8 * bytes / weights);
}

// llama-server does not tell. A server elsewhere most likely has a GPU.
bool may_use_gpu(const servers::Interview& interview) {
  std::error_code unseen;
#ifdef __APPLE__
  constexpr bool has_metal = true;
#else
  constexpr bool has_metal = false;
#endif
  return interview.server.uses_gpu.value_or(!interview.is_on_this_machine || has_metal ||
                                            fs::exists("/dev/nvidiactl", unseen) ||
                                            fs::exists("/dev/kfd", unseen));
}

}  // namespace

void assume_numerics(Trace& trace, const AnyModel& model, const JudgeOptions& options,
                     const servers::Interview* interview) {
  Replies& replies = *trace.replies;
  const servers::Server unknown;
  const servers::Server& server = interview != nullptr ? interview->server : unknown;
  const bool is_gguf = !fs::is_directory(model.path());
  const auto assume = [&](std::string words) {
    replies.source_of_numerics = "assumed";
    if (!options.precision && options.profile == nullptr)
      replies.assumed.push_back(std::move(words));
  };
  replies.sign_of_other_weights = sign_of_other_weights(server, model);
  Numerics numerics;
  if (server.precision) {
    numerics.precision = *server.precision;
  } else if (replies.type_of_logits && !server.is_ggml) {
    numerics.precision = *replies.type_of_logits;
    replies.source_of_numerics = "inferred";
  } else if (server.is_ggml || is_gguf) {
    const bool is_on_gpu = interview != nullptr && may_use_gpu(*interview);
    numerics = find_named(profiles(), is_on_gpu ? "llama.cpp-gpu" : "llama.cpp")->numerics;
    assume(fmt::format("llama.cpp's kernels for a {}{}; --profile and --kv say otherwise",
                       is_on_gpu ? "GPU" : "CPU",
                       options.cache ? "" : ", and its usual f16 cache"));
  } else {
    numerics.precision = type_of_folder(model.path(), server.reads_dtype);
    const bool is_narrowed = server.narrows_f32 && numerics.precision == Precision::F32;
    if (is_narrowed) numerics.precision = Precision::Bf16;
    assume(fmt::format("{}, {}; --precision says otherwise", info(numerics.precision).name,
                       is_narrowed ? "as the server's default" : "as the model is stored"));
  }
  trace.info.precision = info(numerics.precision).name;
  trace.info.kv = server.cache.empty() ? numerics.cache.name() : server.cache;
  trace.info.numerics = numerics_details(numerics);
}

}  // namespace lockstep
