#pragma once

#include "harness/commands/golden.hpp"
#include "harness/commands/verify_calls.hpp"

namespace lockstep {

// As write_golden, for one call of a model that is more than a causal decoder of text. The golden
// also holds that call's inputs, as the model's own processor makes them.
void write_golden_of_calls(const AnyModel& model, const SpecOptions& spec, const CallInputs& inputs,
                           const GoldenRecipe& recipe, size_t threads,
                           const std::filesystem::path& file);

}  // namespace lockstep
