#include "harness/trace/trace.hpp"

#include "engine/model/error.hpp"

namespace lockstep {

void require_format_version(int version) {
  if (version != trace_format_version) {
    throw Error("format version {} is not supported; this release reads {}", version,
                trace_format_version);
  }
}

KnownShapes shapes_of(const Trace& trace) {
  KnownShapes shapes;
  for (const auto& [site, stored] : trace.sites) shapes[site] = stored.shape;
  return shapes;
}

}  // namespace lockstep
