#pragma once

#include "engine/model/model.hpp"
#include "harness/trace/trace.hpp"

namespace lockstep {

KnownShapes shapes_of(const Model& model);

// An HDF5 trace or a dump folder. Without `known`, a folder's shapes are those of the model that it
// names, if that is there.
std::unique_ptr<Trace> open_trace(const std::filesystem::path& path, const KnownShapes& known = {});

}  // namespace lockstep
