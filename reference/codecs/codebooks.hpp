#pragma once

#include <string_view>
#include <vector>

namespace lockstep::reference::blocks {

// The short vectors among which an IQ type chooses. They are some of the points of a lattice.
class Codebook {
 public:
  // A point's coordinates are the digits of its number, the lowest first, and each digit stands for
  // one of `levels`. `members` is a hexadecimal bitmap, also lowest first, of the chosen numbers.
  Codebook(size_t dimensions, const std::vector<int>& levels, std::string_view members);

  // Coordinate i of an entry, where i may run on past the point's dimensions.
  int at(int entry, size_t i) const {
    return coordinates_[static_cast<size_t>(entry) * dimensions_ + i % dimensions_];
  }

 private:
  size_t dimensions_;
  std::vector<int> coordinates_;
};

extern const Codebook iq2_xxs_points, iq2_xs_points, iq2_s_points, iq3_xxs_points, iq3_s_points,
    iq1_points;

}  // namespace lockstep::reference::blocks
