#pragma once

#include <filesystem>

#include "harness/trace/trace.hpp"

namespace lockstep {

// One tensor of a dump folder, which has a file in each step.
class DumpedTensor {
 public:
  struct Piece {
    std::filesystem::path file;
    std::string shown_as;  // in messages
    std::vector<size_t> rows;
    RowShape shape;
    size_t lead = 1;  // the product of the axes that come before the rows
  };

  // Steps come in order.
  void add(Piece piece);
  // As `stored.shape`. A head that a file has narrower is filled up with zeros.
  Matrix read(RowRange rows) const;

  const std::vector<Piece>& pieces() const { return pieces_; }

  StoredSite stored;

 private:
  std::vector<Piece> pieces_;
};

}  // namespace lockstep
