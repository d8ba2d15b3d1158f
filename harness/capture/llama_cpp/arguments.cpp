#include "harness/capture/llama_cpp/arguments.hpp"

#include <getopt.h>

#include <algorithm>
#include <sstream>

namespace lockstep {
namespace {

llama_model_kv_override parse_override(const std::string& text) {
  llama_model_kv_override setting{};
  setting.tag = LLAMA_KV_OVERRIDE_TYPE_FLOAT;
  int length = 0;
  if (sscanf(text.c_str(), "%127[^=]=%lf%n", setting.key, &setting.val_f64, &length) != 2 ||
      length != std::ssize(text))
    throw std::runtime_error("--set takes KEY=NUMBER");
  return setting;
}

}  // namespace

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

Arguments parse(int argc, char** argv) {
  Arguments arguments;
  for (const auto& [name, variable] : {std::pair{"model", "LOCKSTEP_MODEL"},
                                       {"tokens-file", "LOCKSTEP_TOKENS_FILE"},
                                       {"steps", "LOCKSTEP_STEPS"},
                                       {"sequences-file", "LOCKSTEP_SEQUENCES_FILE"},
                                       {"rewinds", "LOCKSTEP_REWINDS"},
                                       {"output", "LOCKSTEP_DUMP"}}) {
    if (const char* value = std::getenv(variable)) arguments.named[name] = value;
  }
  // Lockstep also says f32 when no cache was asked for, and then llama.cpp's default should stand.
  if (const char* cache = std::getenv("LOCKSTEP_KV");
      cache != nullptr && cache != std::string("f32"))
    arguments.named["kv"] = cache;
  std::vector<option> options = {{"help", no_argument, nullptr, 0}};
  for (const char* name :
       {"model", "output", "prompt", "tokens", "tokens-file", "prompts-file", "steps", "flash-attn",
        "kv", "set", "threads", "device", "gpu-layers", "observe"})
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

}  // namespace lockstep
