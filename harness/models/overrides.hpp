#pragma once

#include "base/files.hpp"

namespace lockstep {

// A model folder as a server sees it that was told to override settings of its config.json: links
// to the folder's files, beside a config.json of its own. `overrides` is a JSON object.
std::unique_ptr<ScratchFolder> with_overrides(const std::filesystem::path& folder,
                                              std::string_view overrides);

}  // namespace lockstep
