#include "harness/commands/golden_of_calls.hpp"

#include "base/json_file.hpp"
#include "base/python.hpp"
#include "harness/products/library.hpp"
#include "harness/replay/noisy_pass.hpp"
#include "harness/run/open_trace.hpp"
#include "harness/trace/writer.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

void write_inputs(const fs::path& model, const SpecOptions& spec, const CallInputs& inputs,
                  const fs::path& dump) {
  const Json wanted = {{"prompt", inputs.prompt ? Json(*inputs.prompt) : Json()},
                       {"tokens", inputs.tokens},
                       {"images", inputs.files.images},
                       {"audio", inputs.files.audio}};
  run_python(
      {.module = "calls.inputs",
       .arguments = {fs::absolute(model), dump, spec.trusts_remote_code ? "trusted" : "untrusted"},
       .input = wanted.dump(),
       .result = "inputs",
       .packages = "torch transformers pillow soundfile soxr",
       .limit = std::chrono::hours(1)});
}

}  // namespace

void write_golden_of_calls(const AnyModel& model, const SpecOptions& spec, const CallInputs& inputs,
                           const GoldenRecipe& recipe, size_t threads, const fs::path& file) {
  if (recipe.last_logits) throw Error("--last-logits is only for a decoder of text");
  const ScratchFolder dump;
  write_inputs(model.path(), spec, inputs, dump.path());
  const DumpOfCalls calls = as_dump_of_calls(dump.path(), model.path(), spec).value();
  const AnyModel described(calls.model, calls.with_graph(spec));
  require_within(recipe.filter, described);
  const auto given = open_trace(calls.joined(), described);
  const reference::Graph graph = described.graph(1);

  std::vector<bool> is_kept;
  std::vector<Site> order;
  for (const reference::Node& node : graph) {
    is_kept.push_back(given->sites.contains(node.site) ||
                      (node.is_site && recipe.filter.records(node.site, 1)));
    if (is_kept.back()) order.push_back(node.site);
  }
  const ScratchFolder scratch(fs::absolute(file).parent_path());
  const fs::path exact = scratch.path() / "exact.h5";
  TraceWriter writer(exact, 1, {});
  const Numerics unrounded{Precision::F64};
  NoisyPass pass{graph, given->timeline, unrounded, {threads, &openblas_products}};
  pass.noisy_runs = 0;
  pass.inputs = given.get();
  pass.run(is_kept, [&](size_t node, const Ensemble& values) {
    writer.append(graph[node].site, graph[node].type.row(1), values.exact.values, 1);
  });
  TraceInfo info;
  info.weights_id = described.weights_id();
  info.backend = "reference";
  info.precision = "f64";
  info.writer = "lockstep " LOCKSTEP_VERSION;
  info.sites = declaration_of(order);
  writer.finish(info, given->timeline);
  save_with_limits(exact, graph, recipe, threads, file);
}

}  // namespace lockstep
