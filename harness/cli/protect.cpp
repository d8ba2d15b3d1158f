#include "harness/cli/protect.hpp"

#include "base/error.hpp"
#include "base/mapped_file.hpp"
#include "harness/commands/gate/manifest.hpp"
#include "harness/models/listed_gguf.hpp"
#include "harness/trace/array_file.hpp"

namespace lockstep::cli {
namespace {

namespace fs = std::filesystem;

bool starts_with(const fs::path& file, std::string_view signature) {
  return MappedFile(file).text().starts_with(signature);
}

bool is_same(const fs::path& one, const fs::path& other) {
  std::error_code absent;
  return fs::equivalent(one, other, absent);
}

bool is_part_of_model_folder(const fs::path& target) {
  const std::string name = target.filename().string();
  const bool model_file = name == "config.json" || name == "tokenizer.json" ||
                          name.find(".safetensors") != std::string::npos;
  if (name == "adapter_config.json" || name == "adapter_model.safetensors") return true;
  return model_file && fs::exists(target.parent_path() / "config.json");
}

bool is_part_of_dump(const fs::path& target, const fs::path& dump) {
  const fs::path folder = fs::canonical(target).parent_path();
  return is_same(target, dump / "meta.json") || is_same(target, dump / ggml_graph_file) ||
         ((ArrayFile::has_known_extension(target) || target.filename() == "call.json") &&
          (is_same(folder, dump) || is_same(folder.parent_path(), dump)));
}

bool is_input(const Arguments& a, const fs::path& target) {
  std::vector<fs::path> inputs(a.verdicts.begin(), a.verdicts.end());
  if (a.model_options.graph) inputs.push_back(*a.model_options.graph);
  for (const auto& files : {a.images, a.audio})
    inputs.insert(inputs.end(), files.begin(), files.end());
  if (a.pairing.map) inputs.push_back(*a.pairing.map);
  if (a.manifest) std::ranges::copy(gate::input_files(*a.manifest), std::back_inserter(inputs));
  for (const auto& input : {a.model, a.source_model, a.trace, a.earlier_trace, a.expected,
                            a.prompt_file, a.tokens_file, a.prompts_file, a.manifest}) {
    if (input) inputs.emplace_back(*input);
  }
  return std::ranges::any_of(inputs, [&](const fs::path& input) {
    return is_same(input, target) || is_part_of_dump(target, input);
  });
}

}  // namespace

void protect_inputs(const Arguments& arguments, const fs::path& target) {
  if (!fs::is_regular_file(target)) return;
  if (is_input(arguments, target))
    throw Error("'{}' is an input, and will not be overwritten", target.string());
  // `verify --json model.gguf` is an easy slip.
  if (is_part_of_model_folder(target) || starts_with(target, "GGUF"))
    throw Error("'{}' belongs to a model, and will not be overwritten", target.string());
}

void protect_from_report(const Arguments& arguments, const fs::path& target) {
  protect_inputs(arguments, target);
  if (!fs::is_regular_file(target)) return;
  if (starts_with(target, "\x89HDF"))
    throw Error("'{}' is a trace, and will not be overwritten by a verdict", target.string());
  // As in `gate --json gate.toml`.
  if (target.extension() == ".toml")
    throw Error("'{}' is a manifest, and will not be overwritten by a verdict", target.string());
}

}  // namespace lockstep::cli
