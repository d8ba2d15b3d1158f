#include <getopt.h>
#include <llama.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <memory>
#include <nlohmann/json.hpp>
#include <sstream>
#include <thread>

#include "harness/capture/llama_cpp/node_recorder.hpp"

namespace {

constexpr const char* usage = R"(Records llama.cpp on the CPU as a Lockstep dump folder.

Usage: lockstep-llama --model MODEL.gguf --output DIR (--prompt TEXT | --tokens 1,2,3 | --tokens-file F)
  --steps 28,10,1       rows in each call; the last size repeats (default: one call)
  --flash-attn on|off   default: on
  --kv TYPE             f32, f16 (default), bf16, q8_0 or q4_0
  --set KEY=NUMBER      overrides a real-valued setting of the model; may be repeated
  --threads N

Under `lockstep verify MODEL --run lockstep-llama` it needs no arguments.
)";

// Past this many tokens, scores and probabilities would dwarf the other sites.
constexpr size_t most_tokens_with_scores = 256;

struct Arguments {
  std::map<std::string, std::string> named = {{"flash-attn", "on"}, {"kv", "f16"}};
  std::vector<llama_model_kv_override> overrides;

  const std::string& operator[](const std::string& name) const {
    if (!named.contains(name)) throw std::runtime_error(std::string("give --").append(name));
    return named.at(name);
  }
};

std::vector<int32_t> numbers_in(std::string text, const std::string& what) {
  std::ranges::replace_if(
      text, [](char letter) { return letter == ',' || letter == '[' || letter == ']'; }, ' ');
  std::istringstream words(text);
  std::vector<int32_t> numbers;
  for (int32_t number = 0; words >> number;) numbers.push_back(number);
  if (!words.eof() || numbers.empty() || std::ranges::min(numbers) < 0)
    throw std::runtime_error(what + " must be whole numbers between commas");
  return numbers;
}

llama_model_kv_override parse_override(const std::string& text) {
  llama_model_kv_override setting{};
  setting.tag = LLAMA_KV_OVERRIDE_TYPE_FLOAT;
  int length = 0;
  if (sscanf(text.c_str(), "%127[^=]=%lf%n", setting.key, &setting.val_f64, &length) != 2 ||
      length != std::ssize(text))
    throw std::runtime_error("--set takes KEY=NUMBER");
  return setting;
}

Arguments parse(int argc, char** argv) {
  Arguments arguments;
  for (const auto& [name, variable] : {std::pair{"model", "LOCKSTEP_MODEL"},
                                       {"tokens-file", "LOCKSTEP_TOKENS_FILE"},
                                       {"steps", "LOCKSTEP_STEPS"},
                                       {"output", "LOCKSTEP_DUMP"}}) {
    if (const char* value = std::getenv(variable)) arguments.named[name] = value;
  }
  std::vector<option> options = {{"help", no_argument, nullptr, 0}};
  for (const char* name : {"model", "output", "prompt", "tokens", "tokens-file", "steps",
                           "flash-attn", "kv", "set", "threads"})
    options.push_back({name, required_argument, nullptr, 0});
  options.emplace_back();
  for (int index = 0, found = 0;
       (found = getopt_long(argc, argv, "", options.data(), &index)) != -1;) {
    if (found != 0) throw std::runtime_error("try --help");
    const std::string name = options[static_cast<size_t>(index)].name;
    arguments.named[name] = optarg != nullptr ? optarg : "";
    if (name == "set") arguments.overrides.push_back(parse_override(optarg));
  }
  if (optind < argc) throw std::runtime_error("every argument needs an option's name; try --help");
  arguments.overrides.emplace_back();  // ends the list
  return arguments;
}

std::vector<int32_t> input_of(const Arguments& arguments, const llama_vocab* vocab) {
  if (arguments.named.contains("prompt")) {
    const std::string& text = arguments["prompt"];
    std::vector<int32_t> tokens(text.size() + 8);
    const int32_t count =
        llama_tokenize(vocab, text.data(), static_cast<int32_t>(text.size()), tokens.data(),
                       static_cast<int32_t>(tokens.size()), true, true);
    if (count <= 0) throw std::runtime_error("the prompt gives no tokens");
    tokens.resize(static_cast<size_t>(count));
    return tokens;
  }
  if (!arguments.named.contains("tokens-file") || arguments.named.contains("tokens"))
    return numbers_in(arguments["tokens"], "--tokens");
  std::ifstream file(arguments["tokens-file"]);
  if (!file) throw std::runtime_error("cannot open the --tokens-file");
  const std::string text(std::istreambuf_iterator<char>(file), {});
  return numbers_in(text.substr(text.starts_with("\xEF\xBB\xBF") ? 3 : 0), "--tokens-file");
}

std::vector<std::vector<int32_t>> steps_of(const Arguments& arguments,
                                           std::span<const int32_t> rest) {
  const std::vector<int32_t> sizes = arguments.named.contains("steps")
                                         ? numbers_in(arguments["steps"], "--steps")
                                         : std::vector{INT32_MAX};
  if (std::ranges::min(sizes) == 0) throw std::runtime_error("a step needs at least one row");
  std::vector<std::vector<int32_t>> steps;
  while (!rest.empty()) {
    const auto rows =
        rest.first(std::min<size_t>(rest.size(), sizes[std::min(steps.size(), sizes.size() - 1)]));
    steps.emplace_back(rows.begin(), rows.end());
    rest = rest.subspan(rows.size());
  }
  return steps;
}

llama_context_params context_of(const Arguments& arguments, size_t tokens, size_t largest_step) {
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
  params.n_ctx = static_cast<uint32_t>(tokens);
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
  params.swa_full = true;  // so that a cache slot is a position
  params.op_offload = params.offload_kqv = false;
  return params;
}

void write_meta(const Arguments& arguments, const llama_context_params& params) {
  const bool flash = params.flash_attn_type == LLAMA_FLASH_ATTN_TYPE_ENABLED;
  // Flash attention casts an f32 cache to f16.
  const auto name_of = [&](ggml_type type) {
    return ggml_type_name(flash && type == GGML_TYPE_F32 ? GGML_TYPE_F16 : type);
  };
  nlohmann::json numerics = {
      {"ggml_kernels", true}, {"attention", flash ? "fused" : "eager"}, {"f16_value_sum", flash}};
  if (params.type_v != params.type_k) numerics["kv_values"] = name_of(params.type_v);
  const nlohmann::json meta = {{"model", std::filesystem::absolute(arguments["model"]).string()},
                               {"backend", "llama.cpp"},
                               {"device", "cpu"},
                               {"precision", "f32"},
                               {"kv", name_of(params.type_k)},
                               {"numerics", numerics}};
  std::ofstream file(arguments["output"] + "/meta.json");
  if (!(file << meta << std::endl)) throw std::runtime_error("cannot write meta.json");
}

// Lockstep refuses a dump for as long as this file is in it.
std::filesystem::path mark_unfinished(const std::filesystem::path& dump) {
  std::filesystem::path mark = dump / "UNFINISHED";
  if (!std::ofstream(mark)) throw std::runtime_error("cannot write the dump");
  return mark;
}

void feed(llama_context* context, std::vector<int32_t> tokens) {
  // Unless every row's logits are wanted, the last layer drops the other rows.
  std::vector<int8_t> wants_logits(tokens.size(), 1);
  llama_batch batch = llama_batch_get_one(tokens.data(), static_cast<int32_t>(tokens.size()));
  batch.logits = wants_logits.data();
  if (llama_decode(context, batch) != 0) throw std::runtime_error("llama_decode failed");
}

void record(const Arguments& arguments) {
  if (std::filesystem::exists(arguments["output"] + "/step0"))
    throw std::runtime_error("the output folder holds a dump already");
  llama_log_set(
      [](ggml_log_level level, const char* text, void*) {
        if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
      },
      nullptr);
  ggml_backend_load_all();
  llama_model_params settings = llama_model_default_params();
  settings.n_gpu_layers = 0;
  settings.kv_overrides = arguments.overrides.data();
  const std::unique_ptr<llama_model, void (*)(llama_model*)> model(
      llama_model_load_from_file(arguments["model"].c_str(), settings), llama_model_free);
  if (!model) throw std::runtime_error("llama.cpp cannot load the model");
  const llama_vocab* vocab = llama_model_get_vocab(model.get());
  const std::vector<int32_t> tokens = input_of(arguments, vocab);
  const auto steps = steps_of(arguments, tokens);

  llama_context_params params = context_of(
      arguments, tokens.size(), std::ranges::max(steps, {}, &std::vector<int32_t>::size).size());
  lockstep::NodeRecorder recorder(arguments["output"], tokens.size() <= most_tokens_with_scores);
  recorder.set_heads(static_cast<size_t>(llama_model_n_head(model.get())),
                     static_cast<size_t>(llama_model_n_head_kv(model.get())));
  params.cb_eval = lockstep::NodeRecorder::callback;
  params.cb_eval_user_data = &recorder;
  const std::unique_ptr<llama_context, void (*)(llama_context*)> context(
      llama_init_from_model(model.get(), params), llama_free);
  if (!context) throw std::runtime_error("llama.cpp cannot make a context with these options");
  const std::filesystem::path unfinished = mark_unfinished(arguments["output"]);
  for (const std::vector<int32_t>& step : steps) {
    recorder.start_step(step);
    feed(context.get(), step);
    recorder.finish_step(llama_get_logits(context.get()),
                         static_cast<size_t>(llama_vocab_n_tokens(vocab)));
  }
  write_meta(arguments, params);
  std::filesystem::remove(unfinished);
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const Arguments arguments = parse(argc, argv);
    if (arguments.named.contains("help")) return fputs(usage, stdout) < 0 ? 2 : 0;
    record(arguments);
    return 0;
  } catch (const std::exception& error) {
    fprintf(stderr, "lockstep-llama: error: %s\n", error.what());
    return 2;
  }
}
