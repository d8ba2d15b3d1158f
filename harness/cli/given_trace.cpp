#include "harness/cli/given_trace.hpp"

#include "base/error.hpp"
#include "harness/cli/resolve.hpp"
#include "harness/models/listed_gguf.hpp"
#include "harness/run/open_trace.hpp"

namespace lockstep::cli {

TraceWithModel::TraceWithModel(const std::filesystem::path& path, const Arguments& arguments) {
  namespace fs = std::filesystem;
  SpecOptions spec = arguments.model_options;
  if (fs::is_regular_file(path / ggml_graph_file)) spec.engines_graph = path / ggml_graph_file;
  calls = as_dump_of_calls(path, arguments.model, spec);
  if (calls) model.emplace(calls->model, calls->with_graph(spec));
  const auto find_model = [&](const TraceInfo& info) {
    if (model || (!arguments.model && !fs::exists(info.model))) return model.has_value();
    if (info.backend == "llama.cpp" && fs::is_regular_file(info.model))
      spec.conversion = info.model;
    // Held to the source's own values, a rounded weight would look like a fault.
    if (info.backend == "llama.cpp" && info.model.ends_with(".gguf") && !spec.conversion &&
        arguments.model && !fs::is_regular_file(*arguments.model) &&
        !arguments.model->ends_with(".gguf")) {
      throw Error(
          "the file that llama.cpp ran, '{}', has moved; put it back, or state its new path as "
          "`model` in the dump's meta.json",
          info.model);
    }
    spec.overrides = info.overrides;
    if (!spec.adapter && !info.adapter.empty()) {
      if (!fs::exists(info.adapter))
        throw Error("its adapter '{}' has moved; give it with --adapter", info.adapter);
      spec.adapter = info.adapter;
    }
    model.emplace(arguments.model.value_or(info.model), spec);
    return true;
  };
  const PairingOptions pairing = pairing_of(arguments);
  trace = open_trace(calls ? calls->joined() : path, [&](const TraceInfo& info, size_t tokens) {
    if (find_model(info)) return pairing.sites_of(*model, tokens);
    KnownSites none;
    none.takes_any_name = pairing.is_asked_for();
    return none;
  });
  if (calls) {
    trace->name = path.string();
    trace->scratch = calls->scratch;
  }
  if (!find_model(trace->info))
    throw Error("trace '{}' records no model that is still in place; give --model", trace->name);
  // The engine has the order of the file that it ran, which need not be that of the source.
  if (spec.conversion && trace->info.qk_order.empty() && fs::is_directory(model->path()))
    trace->info.qk_order = name_of(
        AnyModel(*spec.conversion, {.files = {.allows_unknown_settings = true}}).qk_order());
  trace = pair_up(std::move(trace), *model, pairing);
}

std::unique_ptr<Trace> open_paired(const std::filesystem::path& path, const Arguments& arguments,
                                   const std::function<std::unique_ptr<Trace>()>& open) {
  if (!pairing_of(arguments).is_asked_for() && !std::filesystem::exists(path / ggml_graph_file) &&
      !holds_calls(path)) {
    if (auto trace = open(); trace->loose.empty()) return trace;
  }
  return TraceWithModel(path, arguments).trace;
}

}  // namespace lockstep::cli
