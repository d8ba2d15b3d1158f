#pragma once

#include <filesystem>

#include "base/error.hpp"
#include "reference/formats/adapter.hpp"
#include "reports/model_comparison.hpp"

namespace lockstep {

template <typename Work>
auto concerning_model(const std::filesystem::path& path, const Work& work) {
  return concerning(fmt::format("model '{}'", path.string()), work);
}

// Holds a folder or a GGUF file to a folder whose architecture is not built in. The adapter, if
// any, is on the source.
void compare_described(const std::filesystem::path& source, const std::filesystem::path& conversion,
                       const reference::Adapter* adapter, bool trusts_remote_code, size_t threads,
                       reports::ModelComparison& comparison);

}  // namespace lockstep
