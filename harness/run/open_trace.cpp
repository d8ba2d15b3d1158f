#include "harness/run/open_trace.hpp"

#include "engine/model/error.hpp"

namespace lockstep {
namespace {

KnownSites sites_of_named_model(const TraceInfo& info, size_t tokens) {
  // A folder that lists its own sites need not wait for Python.
  if (!info.sites.empty() || info.model.empty() || !std::filesystem::exists(info.model)) return {};
  return AnyModel(info.model, {.files = {.allows_unknown_settings = true}}).sites(tokens);
}

}  // namespace

std::unique_ptr<Trace> open_trace(const std::filesystem::path& path, const SitesFor& sites_for) {
  return concerning(fmt::format("trace '{}'", path.string()), [&] {
    return std::filesystem::is_directory(path) ? open_dump_folder(path, sites_for)
                                               : open_hdf5_trace(path);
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
