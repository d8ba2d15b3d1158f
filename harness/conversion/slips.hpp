#pragma once

#include "reference/codecs/scaled_levels.hpp"

namespace lockstep {

// One way to get the parts of a quantised matrix wrong, in a kernel that reads them or in a
// converter that writes them.
struct Slip {
  enum class Kind { ScaleDropped, ScaleInverted, ScaleAxis, ZeroPoint, PackingOrder, GroupIndex };

  Kind kind;
  std::string_view detail;
  // Returns false, and changes nothing, if the matrix has no such part.
  bool (*apply)(reference::ScaledLevels& matrix);

  // The weight, or a part of one, as it is then read. Empty if it is not stored so.
  reference::CodedWeight misread(const reference::CodedWeight& weight) const;
};

std::span<const Slip> slips();

}  // namespace lockstep
