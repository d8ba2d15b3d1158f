#pragma once

#include <string_view>

namespace lockstep {

// A converter that put a matrix under the wrong name would still have all its values. So a name in
// transformers and one in a GGUF file are held to what their usual words say.

// "q", "k", "v", "qkv", "o", "gate", "up", "down", "first norm", "later norm", "embedding" or
// "output". Empty for any other tensor.
std::string_view role_in_name(std::string_view name);

// False if they name roles that exclude each other.
bool may_hold(std::string_view name_in_gguf, std::string_view name_in_source);

}  // namespace lockstep
