#include "harness/trace/dumped_tensor.hpp"

#include "base/error.hpp"
#include "harness/trace/array_file.hpp"

namespace lockstep {

void DumpedTensor::add(Piece piece) {
  if (pieces_.empty()) stored.shape = piece.shape;
  for (const size_t row : piece.rows) stored.rows.add(row);
  pieces_.push_back(std::move(piece));
}

Matrix DumpedTensor::read(RowRange rows) const {
  const RowShape shape = stored.shape;
  Matrix values(rows, shape.cols());
  for (const Piece& piece : pieces_) {
    if (piece.rows.back() < rows.begin || piece.rows.front() >= rows.end) continue;
    const size_t parts = piece.lead > 1 ? piece.lead : std::max<size_t>(shape.heads, 1);
    const size_t width = piece.shape.cols() / parts;
    const size_t room = values.cols / parts;
    concerning(piece.shown_as, [&] {
      const ArrayFile array(piece.file);
      for (size_t index = 0; index < piece.rows.size(); ++index) {
        const size_t row = piece.rows[index];
        for (size_t part = 0; row >= rows.begin && row < rows.end && part < parts; ++part) {
          const size_t place =
              piece.lead > 1 ? part * piece.rows.size() + index : index * parts + part;
          array.read(place * width, values[row].subspan(part * room, std::min(width, room)));
        }
      }
    });
  }
  return values;
}

}  // namespace lockstep
