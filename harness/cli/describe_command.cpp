#include <fmt/ranges.h>

#include "base/files.hpp"
#include "harness/cli/commands.hpp"
#include "harness/cli/output.hpp"
#include "harness/cli/protect.hpp"
#include "harness/models/any_model.hpp"
#include "harness/models/describer.hpp"
#include "model/hf_quantisation.hpp"
#include "model/safetensors.hpp"
#include "reference/import/description.hpp"
#include "reports/wording.hpp"

namespace lockstep::cli {

int describe_command(const Arguments& arguments) {
  constexpr size_t usual_tokens = 1024;
  const std::filesystem::path output = arguments.output.value();
  protect_inputs(arguments, output);
  if (std::filesystem::is_directory(output))
    throw Error("'{}' is a folder; name a file", output.string());
  if (arguments.max_tokens == 0) throw Error("--max-tokens must be 1 or more");
  const std::string text = concerning(fmt::format("model '{}'", arguments.model.value()), [&] {
    const std::filesystem::path folder = find_model_folder(*arguments.model);
    const std::string quantisation = read_quantisation(folder);
    const bool has_weights = std::filesystem::exists(folder / "model.safetensors") ||
                             std::filesystem::exists(folder / "model.safetensors.index.json");
    const TensorStore store =
        has_weights && !quantisation.empty() ? read_safetensors_folder(folder) : TensorStore();
    const reference::Checkpoint checkpoint(store, quantisation);
    return describe_with_transformers({folder, arguments.max_tokens.value_or(usual_tokens),
                                       arguments.max_tokens.has_value(),
                                       arguments.model_options.trusts_remote_code, &checkpoint});
  });
  const reference::Description description(text);
  write_file(output, text);
  fmt::print(
      "Wrote {}: {} with {} in {}, for up to {}\n", reports::printable(output.string()),
      reports::printable(description.model_type), reports::counted(description.nodes, "node"),
      reports::counted(description.layers, "layer"), reports::counted(description.length, "token"));
  if (!description.unknown_ops.empty()) {
    complain(fmt::format("warning: what follows from these ops cannot be judged: {}",
                         fmt::join(description.unknown_ops, ", ")));
  }
  return 0;
}

}  // namespace lockstep::cli
