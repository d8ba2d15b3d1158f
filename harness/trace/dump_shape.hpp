#pragma once

#include <optional>

#include "model/site.hpp"
#include "reference/tensor/tensor_type.hpp"

namespace lockstep {

struct DumpedShape {
  size_t rows = 0;
  reference::RowShape row;
  size_t lead = 1;  // the product of the axes that come before the rows
};

// How to read an array that should hold `rows` rows of a site, or a lone one. `known` is the site's
// shape in the model, if there is one. Throws if the array fits neither.
DumpedShape interpret_shape(Site site, std::vector<size_t> shape, size_t rows,
                            std::optional<reference::RowShape> known);

// The same for a tensor that may be anything. Its rows are the first axis of their number, but
// not the heads that came first in earlier steps, and `vocab` values are a lone row. Nothing if it
// has no rows.
std::optional<DumpedShape> find_rows(std::vector<size_t> shape, size_t rows, size_t vocab,
                                     size_t lead_so_far);

}  // namespace lockstep
