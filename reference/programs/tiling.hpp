#pragma once

#include <memory>

#include "reference/programs/program.hpp"

namespace lockstep::reference {

// Finds what a formula can compute for a stretch of its tile axis alone. So attention's scores are
// held for a few queries at a time, while its keys are computed once.
class Tiling {
 public:
  explicit Tiling(std::shared_ptr<const Program> formula);

  // Whether each tile does only its share of the step.
  bool divides(const ProgramStep& step) const { return is_cut(step.views[0].buffer); }
  // If not, the one tile is the whole result.
  bool divides_result() const { return is_cut(0); }
  // How many values each place on the axis takes, in all the buffers that are cut.
  size_t values_by_place() const;
  // How many values the tiles read that they share.
  size_t shared_values() const;
  // The program of a tile of `width` places, with the same numbers for its buffers.
  Program tile(size_t width) const;

 private:
  // One of a step's axes, which is [anything, the tile axis, `inner` places].
  struct Split {
    size_t axis = 0;
    size_t inner = 0;
  };

  static constexpr size_t unread = SIZE_MAX;
  static constexpr size_t whole = 0;

  bool is_cut(size_t buffer) const { return strides_[buffer] != whole && is_read(buffer); }
  bool is_read(size_t buffer) const { return strides_[buffer] != unread; }
  std::optional<Split> split_of(const ProgramStep& step) const;
  bool keeps_to_its_place(const ProgramStep& step, const BufferView& view, Split split) const;
  bool pass_back(const ProgramStep& step);
  ProgramStep narrowed(const ProgramStep& step, size_t width) const;

  std::shared_ptr<const Program> formula_;
  size_t count_;
  // By buffer, if it is cut: the stride of the tile axis in it.
  std::vector<size_t> strides_;
};

}  // namespace lockstep::reference
