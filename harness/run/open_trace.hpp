#pragma once

#include "harness/models/any_model.hpp"

namespace lockstep {

// Each opens an HDF5 trace or a dump folder. A folder's files may lack shapes, or be named by a
// model's modules, and so are read with the help of...

// ...a model,
std::unique_ptr<Trace> open_trace(const std::filesystem::path& path, const AnyModel& model);
// ...another trace of it,
std::unique_ptr<Trace> open_trace(const std::filesystem::path& path, const Trace& like);
// ...whatever `sites_for` knows,
std::unique_ptr<Trace> open_trace(const std::filesystem::path& path, const SitesFor& sites_for);
// ...or the model that the folder names, if that is there.
std::unique_ptr<Trace> open_trace(const std::filesystem::path& path);

}  // namespace lockstep
