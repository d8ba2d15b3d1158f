#include "harness/run/open_trace.hpp"

#include "base/error.hpp"
#include "base/python.hpp"

namespace lockstep {
namespace {

KnownSites sites_of_named_model(const TraceInfo& info, size_t tokens) {
  // A folder that lists its own sites need not wait for Python.
  if (!info.sites.empty() || info.model.empty() || !std::filesystem::exists(info.model)) return {};
  return AnyModel(info.model, {.files = {.allows_unknown_settings = true}}).sites(tokens);
}

// It writes files such as step=0___rank=0___….pt, in a folder for each run.
bool is_of_sglangs_dumper(const std::filesystem::path& folder, bool looks_deeper = true) {
  std::error_code unreadable;
  return std::ranges::any_of(
      std::filesystem::directory_iterator(folder, unreadable), [&](const auto& entry) {
        const std::string name = entry.path().filename().string();
        return (name.starts_with("step=") && name.ends_with(".pt")) ||
               (looks_deeper && !name.starts_with("step") && entry.is_directory() &&
                is_of_sglangs_dumper(entry.path(), false));
      });
}

std::unique_ptr<Trace> open_from_sglang(const std::filesystem::path& dumped,
                                        const SitesFor& sites_for) {
  const auto scratch = std::make_shared<ScratchFolder>();
  run_python({.module = "recorders.sglang_dump",
              .arguments = {std::filesystem::absolute(dumped), scratch->path()},
              .input = "",
              .result = "dump",
              .packages = "torch numpy xxhash",
              .limit = std::chrono::hours(24)});
  auto trace = open_dump_folder(scratch->path(), sites_for);
  trace->name = dumped.string();
  trace->scratch = scratch;
  return trace;
}

}  // namespace

std::unique_ptr<Trace> open_trace(const std::filesystem::path& path, const SitesFor& sites_for) {
  return concerning(fmt::format("trace '{}'", path.string()), [&] {
    if (!std::filesystem::exists(path))
      throw Error(
          "no such file or folder; `lockstep.record`, `lockstep-llama` and `lockstep trace` write "
          "one");
    if (!std::filesystem::is_directory(path)) return open_hdf5_trace(path);
    return is_of_sglangs_dumper(path) ? open_from_sglang(path, sites_for)
                                      : open_dump_folder(path, sites_for);
  });
}

std::unique_ptr<Trace> open_trace(const std::filesystem::path& path, const AnyModel& model) {
  return open_trace(path, [&](const TraceInfo&, size_t tokens) { return model.sites(tokens); });
}

std::unique_ptr<Trace> open_trace(const std::filesystem::path& path, const Trace& like) {
  return open_trace(path, [&](const TraceInfo&, size_t) { return sites_of(like); });
}

std::unique_ptr<Trace> open_trace(const std::filesystem::path& path) {
  return open_trace(path, SitesFor(sites_of_named_model));
}

}  // namespace lockstep
