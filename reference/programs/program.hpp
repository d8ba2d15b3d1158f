#pragma once

#include <optional>
#include <string>
#include <vector>

#include "reference/programs/primitives.hpp"
#include "reference/tensor/tensor_type.hpp"

// What a described model computes between its larger ops: primitives, applied to strided views of
// flat buffers. Reshaping, slicing, transposing and broadcasting are only views, and cost nothing.
namespace lockstep::reference {

struct Buffer {
  size_t size = 0;
  Dtype dtype = Dtype::OfEngine;
  // It starts as one of these, or else as zeros.
  std::vector<double> values = {};
  std::optional<size_t> input = {};
  std::optional<size_t> weight = {};
  size_t tile_stride = 0;  // in a tile that has only its part of those: how far that moves
};

struct BufferView {
  size_t buffer = 0;
  size_t offset = 0;
  size_t length = 0;            // of its lanes
  std::vector<size_t> strides;  // for each of the step's axes, and then within a lane
  size_t tile_stride = 0;       // in a tile: how far it moves with the tile's place
};

// Applies its primitive once for each index into `shape`.
struct ProgramStep {
  const Primitive* primitive = nullptr;
  std::vector<size_t> shape;
  std::vector<BufferView> views;  // the result first
};

// An axis of a program's result, which is [anything, count, stride].
struct TileAxis {
  size_t count = 1;
  size_t stride = 1;
  size_t lane = 1;  // how many values lie along the result's last axis
};

class Program {
 public:
  // Buffer 0 is the result. Throws unless every step stays within its buffers.
  Program(size_t tokens, std::vector<Buffer> all_buffers, std::vector<ProgramStep> all_steps,
          std::string as_json, std::optional<TileAxis> of_formula = {});

  // The tokens that its inputs and result hold, or 0 if it takes each token alone.
  size_t length;
  std::vector<Buffer> buffers;
  std::vector<ProgramStep> steps;
  std::string text;  // as the graph file has it
  // Only a formula has this: a program over whole tensors, which is computed a tile at a time.
  std::optional<TileAxis> tile_axis;

  size_t width_of(size_t buffer) const {
    return buffers[buffer].size / std::max<size_t>(length, 1);
  }
  // Whether it holds the same values in every row or tile, and so is computed only once.
  bool is_constant(size_t buffer) const { return is_constant_[buffer]; }
  bool is_written(size_t buffer) const { return is_written_[buffer]; }
  size_t last_step_using(size_t buffer) const { return last_steps_[buffer]; }
  // The most values that its buffers hold at one time.
  size_t peak_size() const;
  // Whether its result is only its inputs' values, rearranged and not rounded.
  bool only_moves() const;

 private:
  void require_valid(const ProgramStep& step, size_t largest) const;
  void trim_buffers();
  void find_constants();

  std::vector<bool> is_constant_;
  std::vector<bool> is_written_;
  std::vector<size_t> last_steps_;
};

}  // namespace lockstep::reference
