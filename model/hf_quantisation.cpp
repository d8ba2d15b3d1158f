#include "model/hf_quantisation.hpp"

#include "base/json_file.hpp"

namespace lockstep {
namespace {

std::string with_method(Json settings, std::string_view usual_method) {
  if (!settings.is_object()) throw Error("the settings of the quantisation must be an object");
  if (!has_field(settings, "quant_method") && !usual_method.empty())
    settings["quant_method"] = usual_method;
  if (!has_field(settings, "quant_method")) throw Error("quantization_config has no quant_method");
  return settings.dump();
}

}  // namespace

std::string read_quantisation(const std::filesystem::path& folder) {
  const std::string own = concerning("config.json", [&] {
    const Json config = parse_python_json(MappedFile(folder / "config.json").text());
    // MLX keeps the configuration of a checkpoint that it has converted beside its own.
    if (has_field(config, "quantization")) return with_method(config["quantization"], "mlx");
    for (const Json& level : {config, field(config, "text_config", Json())}) {
      if (!has_field(level, "quantization_config")) continue;
      const Json& settings = level["quantization_config"];
      return with_method(settings, has_field(settings, "load_in_4bit") ? "bitsandbytes" : "");
    }
    return std::string();
  });
  if (!own.empty()) return own;
  for (const auto& one : {std::pair{"hf_quant_config.json", "modelopt"},
                          {"quantize_config.json", "gptq"},
                          {"quant_config.json", "awq"}}) {
    if (!std::filesystem::exists(folder / one.first)) continue;
    return concerning(one.first, [&] {
      const Json settings = read_json_object(folder / one.first);
      return with_method(field(settings, "quantization", settings), one.second);
    });
  }
  return "";
}

}  // namespace lockstep
