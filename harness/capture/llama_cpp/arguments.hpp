#pragma once

#include <llama.h>

#include <map>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace lockstep {

struct Arguments {
  std::map<std::string, std::string> named = {{"flash-attn", "on"}, {"kv", "f16"}};
  std::vector<llama_model_kv_override> overrides;

  bool has(const std::string& name) const { return named.contains(name); }
  const std::string& operator[](const std::string& name) const {
    if (!named.contains(name)) throw std::runtime_error(std::string("give --").append(name));
    return named.at(name);
  }
};

// With the defaults that `--run` gives.
Arguments parse(int argc, char** argv);
std::vector<int32_t> numbers_in(std::string text, const std::string& what);

}  // namespace lockstep
