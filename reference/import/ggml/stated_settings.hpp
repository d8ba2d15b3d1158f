#pragma once

#include <functional>
#include <optional>

#include "reference/import/ggml/listing.hpp"

namespace lockstep::reference::ggml {

// The engine's graph has the constants that the engine ran with. Where the model's file states one,
// and no op of the graph has it, this puts the file's value in. `stated` takes a key without the
// architecture's name.
void restore_stated_settings(std::vector<Entry>& entries,
                             const std::function<std::optional<float>(std::string_view)>& stated);

}  // namespace lockstep::reference::ggml
