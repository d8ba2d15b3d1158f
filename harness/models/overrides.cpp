#include "harness/models/overrides.hpp"

#include "base/json_file.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// transformers 4 has rope_theta and rope_scaling where 5 has rope_parameters, and a user may
// override either in a file of either. This gives the file the older names, unless it has a set for
// each kind of layer.
void respell_rope(const Json& overrides, Json& config) {
  const bool overrides_scaling =
      overrides.contains("rope_scaling") || overrides.contains("rope_parameters");
  if (!overrides_scaling && !overrides.contains("rope_theta")) return;
  if (Json own = field(config, "rope_parameters", Json::object()); own.contains("rope_theta")) {
    for (const char* key : {"rope_theta", "partial_rotary_factor"}) {
      if (own.contains(key)) config[key] = own[key];
      own.erase(key);
    }
    config["rope_scaling"] = own;
    config.erase("rope_parameters");
  }
  if (overrides_scaling) config.erase("rope_scaling");
}

// A setting is replaced whole, but the configuration of a part, such as `text_config`, is edited.
void override_in(const Json& overrides, Json& config) {
  respell_rope(overrides, config);
  for (const auto& [key, value] : overrides.items()) {
    const bool is_a_part = key.ends_with("_config") && key != "quantization_config";
    if (is_a_part && value.is_object() && config[key].is_object()) {
      override_in(value, config[key]);
    } else {
      config[key] = value;
    }
  }
}

}  // namespace

std::unique_ptr<ScratchFolder> with_overrides(const fs::path& folder, std::string_view overrides) {
  auto copy = std::make_unique<ScratchFolder>();
  for (const fs::path& file : fs::directory_iterator(fs::absolute(folder))) {
    if (file.filename() != "config.json") fs::create_symlink(file, copy->path() / file.filename());
  }
  Json config = read_python_json(folder / "config.json");
  concerning("'overrides'", [&] { override_in(parse_json_object(overrides), config); });
  write_file(copy->path() / "config.json", config.dump());
  return copy;
}

}  // namespace lockstep
