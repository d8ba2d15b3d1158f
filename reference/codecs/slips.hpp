#pragma once

#include "reference/codecs/scaled_levels.hpp"

namespace lockstep {

// One way to get the parts of a quantised matrix wrong, in a kernel that reads them or in a
// converter that writes them.
struct Slip {
  struct Kind {
    std::string_view fault;      // its name in a kernel
    std::string_view in_a_file;  // its name in a conversion
    std::string_view remedy;     // completes "it agrees if ...", before the detail
  };

  Kind kind;
  std::string_view detail;
  // Returns false, and changes nothing, if the matrix has no such part.
  bool (*apply)(reference::ScaledLevels& matrix);

  // The weight, or a part of one, as it is then read. Empty if it is not stored so.
  reference::CodedWeight misread(const reference::CodedWeight& weight) const;
};

std::span<const Slip> slips();

}  // namespace lockstep
