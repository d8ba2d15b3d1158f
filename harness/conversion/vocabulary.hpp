#pragma once

#include "model/tokenizer/tokenizer.hpp"
#include "reports/model_comparison.hpp"

namespace lockstep {

// The text of the first `ids` ids, the merges, what is put around a prompt, and some texts' ids.
std::vector<reports::ModelDifference> compare_vocabularies(const Tokenizer& a, const Tokenizer& b,
                                                           size_t ids);

}  // namespace lockstep
