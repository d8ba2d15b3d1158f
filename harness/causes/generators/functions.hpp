#pragma once

#include <vector>

#include "reference/programs/primitives.hpp"

namespace lockstep::generators {

const reference::Primitive& primitive_named(std::string_view name);

std::vector<const reference::Primitive*> functions_of_one_value();
// Those that take the same inputs, and that an engine might have in its place.
std::vector<const reference::Primitive*> other_functions(const reference::Primitive& primitive);

}  // namespace lockstep::generators
