#include "harness/run/open_trace.hpp"

#include "engine/model/error.hpp"
#include "reference/families/decoder.hpp"

namespace lockstep {

KnownShapes shapes_of(const Model& model) {
  KnownShapes shapes;
  for (const reference::Node& node : reference::build_graph(model))
    shapes[node.site] = node.type.row();
  return shapes;
}

std::unique_ptr<Trace> open_trace(const std::filesystem::path& path, const KnownShapes& known) {
  const auto shapes_for = [&](const TraceInfo& info) {
    if (!known.empty() || info.model.empty() || !std::filesystem::exists(info.model)) return known;
    return shapes_of(Model(info.model, {.allows_unknown_settings = true}));
  };
  return concerning(fmt::format("trace '{}'", path.string()), [&] {
    return std::filesystem::is_directory(path) ? open_dump_folder(path, shapes_for)
                                               : open_hdf5_trace(path);
  });
}

}  // namespace lockstep
