#pragma once

#include <filesystem>
#include <string>

namespace lockstep {

// The cached folder of "owner/name", or the file "owner/name/file.gguf". Nothing is downloaded: if
// it is absent, the error gives the command that does.
std::filesystem::path find_in_hub_cache(const std::string& id);

}  // namespace lockstep
