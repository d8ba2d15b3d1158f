#include "harness/trace/trace.hpp"

#include "engine/model/error.hpp"

namespace lockstep {

void require_format_version(int version) {
  if (version != trace_format_version) {
    throw Error("format version {} is not supported; this release reads {}", version,
                trace_format_version);
  }
}

KnownShapes shapes_of(const Model& model) {
  KnownShapes shapes;
  for (const reference::Node& node : reference::build_graph(model)) shapes[node.site] = node.shape;
  return shapes;
}

KnownShapes shapes_of(const Trace& trace) {
  KnownShapes shapes;
  for (const auto& [site, stored] : trace.sites) shapes[site] = stored.shape;
  return shapes;
}

std::unique_ptr<Trace> open_trace(const std::filesystem::path& path, const KnownShapes& known) {
  return concerning(fmt::format("trace '{}'", path.string()), [&] {
    return std::filesystem::is_directory(path) ? open_dump_folder(path, known)
                                               : open_hdf5_trace(path);
  });
}

}  // namespace lockstep
