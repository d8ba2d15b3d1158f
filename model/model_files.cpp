#include "model/model_files.hpp"

#include <set>

#include "base/named.hpp"
#include "model/hub_cache.hpp"

namespace lockstep {

namespace fs = std::filesystem;

const StoredTensor* ModelFiles::find(const TensorSpec& spec) const {
  auto found = store.tensors.find(spec.name(format));
  if (found == store.tensors.end() && spec.id.role == Role::Output && config.tied_output) {
    found = store.tensors.find(tensor_specs(config).front().name(format));
  }
  return found == store.tensors.end() ? nullptr : &found->second;
}

Weight ModelFiles::bind(const TensorSpec& spec) const {
  const std::string& name = spec.name(format);
  const StoredTensor* tensor = find(spec);
  if (tensor == nullptr) throw Error("tensor '{}' is missing", name);
  if (tensor->type == nullptr) {
    throw Error("tensor '{}' has weight type {}, which is not supported (supported: {})", name,
                tensor->type_name, list_names(weight_types));
  }
  if (tensor->shape != spec.stored_shape()) {
    throw Error("tensor '{}' has shape [{}] where the configuration needs [{}]", name,
                fmt::join(tensor->shape, ", "), fmt::join(spec.stored_shape(), ", "));
  }
  if (spec.shape.size() == 1 && tensor->type->block_values > 1) {
    throw Error("tensor '{}' is a quantised vector, which is not supported", name);
  }
  const size_t skipped = spec.shape.size() == 2 ? spec.first * spec.cols() : spec.first;
  return {tensor->type->type, spec.rows(), spec.cols(),
          tensor->data + bytes_for(tensor->type->type, skipped)};
}

std::vector<std::string> ModelFiles::unused_tensors() const {
  std::set<std::string> used;
  for (const TensorSpec& spec : tensor_specs(config)) used.insert(spec.name(format));
  std::vector<std::string> unused;
  for (const auto& [name, tensor] : store.tensors) {
    if (!used.contains(name)) unused.push_back(name);
  }
  return unused;
}

ModelFiles read_model_files(const fs::path& path, const ModelOptions& options) {
  return concerning(fmt::format("model '{}'", path.string()), [&] {
    const fs::path found = fs::exists(path) ? path : find_in_hub_cache(path.string());
    if (found.extension() == ".safetensors" || found.filename() == "config.json") {
      throw Error("name the folder that holds this file");
    }
    ModelFiles files = fs::is_directory(found) ? read_hf_model(found) : read_gguf_model(found);
    files.path = found;
    files.config.validate();
    if (!files.ignored_settings.empty() && !options.allows_unknown_settings) {
      throw Unsupported(
          "setting '{}' is not supported and may change the arithmetic; to run without it, use "
          "--allow-unknown-settings",
          files.ignored_settings.front());
    }
    return files;
  });
}

}  // namespace lockstep
