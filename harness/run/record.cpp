#include "harness/run/record.hpp"

#include "base/error.hpp"
#include "base/files.hpp"
#include "harness/run/open_trace.hpp"
#include "harness/run/recorder.hpp"
#include "harness/trace/identity.hpp"
#include "harness/trace/writer.hpp"

namespace lockstep {
namespace {

std::string recorded_path(const AnyModel& model) {
  return std::filesystem::absolute(model.path()).lexically_normal().string();
}

TraceInfo describe_run(const AnyModel& model, const RunSpec& spec, const RunResult& result) {
  const Numerics numerics = spec.numerics();
  std::vector<std::string> faults(spec.injections.size());
  std::ranges::transform(spec.injections, faults.begin(), &Injection::text);
  return {.model = recorded_path(model),
          .architecture_id = model.architecture_id(),
          .weights_id = model.weights_id(),
          .config = model.architecture(),
          .qk_order = std::string(name_of(model.qk_order())),
          .backend = std::string(name_of(spec.backend)),
          .device = result.device,
          .precision = std::string(info(numerics.precision).name),
          .kv = std::string(spec.cache.name()),
          .numerics = numerics_details(numerics),
          .injected = fmt::format("{}", fmt::join(faults, " ")),
          .writer = "lockstep " LOCKSTEP_VERSION,
          .drift_classes = {},
          .sites = {}};
}

void require_room(const std::map<Site, RowShape>& shapes, size_t rows, const Recording& recording) {
  double bytes = 0;
  for (const auto& [site, shape] : shapes)
    bytes +=
        static_cast<double>(rows) * static_cast<double>(shape.cols()) * (recording.float64 ? 8 : 4);
  // Writing gives the better message for a folder that cannot be asked.
  std::error_code unknown;
  const auto space = std::filesystem::space(
      std::filesystem::weakly_canonical(std::filesystem::absolute(recording.file), unknown)
          .parent_path(),
      unknown);
  if (unknown || space.capacity == 0 || bytes <= static_cast<double>(space.available)) return;
  throw Error(
      "the trace would take {:.1f} GB, and the disk of '{}' has {:.1f} GB free; record less with "
      "--layers or --sites, use fewer tokens, or choose another folder (for scratch files, TMPDIR)",
      bytes / 1e9, recording.file.string(), static_cast<double>(space.available) / 1e9);
}

}  // namespace

RunResult record_trace(const AnyModel& model, const RunSpec& spec, const Job& job,
                       const Recording& recording) {
  if (!model.takes_tokens())
    throw Error(
        "the model takes no tokens, so only a dump can give it inputs; lockstep.record makes one");
  const size_t longest = job.longest();
  std::map<Site, RowShape> shapes;
  std::vector<Site> order;
  for (const reference::Node& node : model.graph(longest)) {
    if (!node.is_site || !recording.wants(node.site)) continue;
    shapes[node.site] = node.type.row(longest);
    order.push_back(node.site);
  }
  if (shapes.empty()) throw Error("--layers and --sites match no site of this model");
  require_room(shapes, job.rows(), recording);

  TraceWriter writer(recording.file, job.rows(), {recording.float64});
  Recorder recorder(std::move(shapes), writer);
  RunResult result = run(model, spec, job, &recorder);
  TraceInfo info = describe_run(model, spec, result);
  info.sites = declaration_of(order);
  recorder.finish();
  writer.finish(info, result.timeline, result.samples);
  return result;
}

std::unique_ptr<Trace> capture(const AnyModel& model, const RunSpec& spec, const Job& job,
                               const Recording& recording) {
  if (spec.external) {
    const ScratchFolder work(recording.file.parent_path());
    const auto dump = spec.external->run(model, job, spec.numerics(), work.path());
    TraceInfo info = dump->info;
    if (info.model.empty()) info.model = recorded_path(model);
    if (info.qk_order.empty()) info.qk_order = name_of(model.qk_order());
    if (info.backend.empty()) info.backend = "--run";
    if (info.device.empty()) info.device = spec.external->command;
    save_trace(*dump, info, recording.file);
  } else {
    record_trace(model, spec, job, recording);
  }
  auto trace = open_trace(recording.file);
  if (spec.external) trace->name = "the dump of the --run command";
  return trace;
}

}  // namespace lockstep
