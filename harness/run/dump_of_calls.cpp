#include "harness/run/dump_of_calls.hpp"

#include "base/json_file.hpp"
#include "harness/models/describer.hpp"
#include "harness/trace/dump_files.hpp"
#include "model/hf_quantisation.hpp"
#include "model/safetensors.hpp"
#include "reference/formats/checkpoint.hpp"

namespace lockstep {

namespace fs = std::filesystem;

bool holds_calls(const fs::path& dump) {
  constexpr auto inputs = std::to_array(
      {"input_ids", "inputs_embeds", "pixel_values", "input_features", "input_values"});
  const fs::path step = dump / "step0";
  const auto has = [&](std::string name) { return fs::exists(step / (name += ".npy")); };
  return fs::exists(step / "call.json") ||
         (std::ranges::any_of(inputs, has) && !list_arrays(step).contains("tokens"));
}

std::optional<DumpOfCalls> as_dump_of_calls(const fs::path& dump,
                                            const std::optional<std::string>& model,
                                            const SpecOptions& options) {
  return concerning(fmt::format("trace '{}'", dump.string()), [&]() -> std::optional<DumpOfCalls> {
    if (!holds_calls(dump)) return std::nullopt;
    require_finished(dump);
    const bool has_meta = fs::exists(dump / "meta.json");
    const fs::path named = model.value_or(
        has_meta ? field<std::string>(read_json_object(dump / "meta.json"), "model", "") : "");
    if (is_a_described_module(named)) return std::nullopt;
    if (!model && !fs::exists(named))
      throw Error("it records no model that is still in place; give --model");
    if (options.graph || options.adapter)
      throw Error(
          "a dump without tokens gets a graph of its own, and takes no --graph or --adapter");
    if (fs::is_regular_file(named))
      throw Error("its model is a file; give the folder that it was converted from with --model");
    DumpOfCalls calls{find_model_folder(named)};
    const TensorStore store = read_safetensors_folder(calls.model);
    const reference::Checkpoint checkpoint(store, read_quantisation(calls.model));
    write_file(calls.graph(),
               describe_calls({calls.model, 0, false, options.trusts_remote_code, &checkpoint},
                              dump, calls.joined()));
    return calls;
  });
}

}  // namespace lockstep
