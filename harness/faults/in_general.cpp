// The general causes, one for each kind of change that harness/changes generates from a graph.

#include "harness/faults/faults.hpp"

namespace lockstep::faults {

std::vector<Fault> in_general() {
  std::vector<Fault> table = {
      {.name = "wrong-constant",
       .description = "has another value or sign for a constant",
       .advice = "Look for a setting that is not read from the model, or that is applied twice.",
       .shows_at = "any site",
       .parameter = {{.name = "value"}}},
      {.name = "wrong-function",
       .description = "applies another function",
       .advice = "Compare this step with the model's own code; a similar model may differ in it.",
       .shows_at = "any site"},
      {.name = "op-skipped",
       .description = "leaves out an op",
       .advice = "Look for a branch that passes over it, a loop that ends early, or a result that "
                 "is not used.",
       .shows_at = "any site"},
      {.name = "wrong-weight",
       .description = "uses another of the model's tensors",
       .advice = "Look at the name or offset by which the loader finds this tensor.",
       .shows_at = "an op with weights"},
      {.name = "wrong-input",
       .description = "gives an op another input",
       .advice = "Look at the buffer that is passed in, and at the offset of each row and sequence "
                 "in it.",
       .shows_at = "any site"},
      {.name = "wrong-keys",
       .description = "reads other keys, values or state than it should",
       .advice =
           "Look at the cache's length, page table and offsets, and at when a state is stored.",
       .shows_at = "attention, or a recurrent layer"},
      {.name = "partial-sum",
       .description = "sums over only some of the terms",
       .advice =
           "Look for a missing all-reduce, or for parts of a split sum that overwrite each other.",
       .shows_at = "a product or a sum"},
      {.name = "permuted",
       .description = "has values in another order",
       .advice = "Look at the strides, reshapes and transposes around this op.",
       .shows_at = "any site"},
      {.name = "not-written",
       .description = "does not write some outputs",
       .advice = "Look at the kernel's bounds and grid size, and at whether its launch failed.",
       .shows_at = "any site"},
  };
  for (Fault& fault : table) {
    fault.needs = Needs::OtherEngine;
    fault.is_general = true;
  }
  return table;
}

}  // namespace lockstep::faults
