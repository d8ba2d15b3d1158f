#pragma once

#include "base/json_file.hpp"
#include "reference/programs/program.hpp"

namespace lockstep::reference {

Dtype read_dtype(const Json& entry);
// The entries of a list, which must be there.
const Json& list_in(const Json& object, const std::string& key);
// An optional whole number, which must be below `count`.
std::optional<size_t> index_in(const Json& object, const std::string& key, size_t count);

Program read_program(const Json& entry);

}  // namespace lockstep::reference
