#include "reference/ops/formula.hpp"

#include "base/error.hpp"
#include "base/progress.hpp"

namespace lockstep::reference {
namespace {

constexpr size_t fewest_values = size_t{1} << 18;  // in a tile, or else threads are not worth it

// A small tile stays in the cache. But each tile reads all that the tiles share, so it should be
// about as large as that.
size_t widest_tile(const Tiling& tiling) {
  constexpr size_t most_values = size_t{1} << 24;
  const size_t values = std::clamp(tiling.shared_values(), fewest_values, most_values);
  return std::max<size_t>(1, values / tiling.values_by_place());
}

// Fills each plane, which is [anything, places, the axis's stride].
void run_tiles(const Formula& op, RowRange places, const Machine::Fill& fill,
               const Arithmetic& arithmetic, Compute compute,
               const std::vector<std::span<double>>& planes) {
  constexpr size_t most_values_at_once = size_t{1} << 26;
  const size_t count = op.bound.program->tile_axis.value().count;
  const size_t stride = op.bound.program->tile_axis.value().stride;
  const bool divides = op.tiling->divides_result();
  size_t tiles = divides ? parts_of(places.size(), widest_tile(*op.tiling)) : 1;
  if (places.size() * op.tiling->values_by_place() >= fewest_values)
    tiles = std::min(parts_of(tiles, compute.threads) * compute.threads, places.size());
  const size_t width = divides ? parts_of(places.size(), tiles) : count;
  const BoundProgram tile{std::make_shared<Program>(op.tiling->tile(width)), op.bound.weights};
  const Machine machine(tile, arithmetic, fill,
                        std::bind_front(&Products::multiply_sheets, compute.products));
  compute.threads = std::clamp<size_t>(
      most_values_at_once / (1 + width * op.tiling->values_by_place()), 1, compute.threads);
  compute.for_each({0, tiles}, [&](size_t index) {
    throw_if_interrupted();
    const size_t begin = places.begin + places.size() * index / tiles;
    const size_t end = places.begin + places.size() * (index + 1) / tiles;
    const size_t first = std::min(begin, count - width);
    const std::vector<double> result = machine.run(fill, first);
    const size_t runs = result.size() / planes.size() / width / stride;  // in each plane
    for (size_t run = 0; run < runs * planes.size(); ++run) {
      std::copy_n(
          &result[(run * width + begin - first) * stride], (end - begin) * stride,
          &planes[run / runs][(run % runs * places.size() + begin - places.begin) * stride]);
    }
  });
}

}  // namespace

Formula::Formula(BoundProgram of_whole_tensors)
    : bound(std::move(of_whole_tensors)), tiling(std::make_shared<Tiling>(bound.program)) {
  const Program& program = *bound.program;
  const auto [count, stride, lane] = program.tile_axis.value();
  const bool has_inputs = std::ranges::any_of(
      program.buffers, [](const Buffer& buffer) { return buffer.input.has_value(); });
  if (program.length != 1 &&
      (has_inputs || program.length != count || program.width_of(0) != stride))
    throw Error("a formula has one row, or else no inputs and a row for each place of its tiles");
}

bool Formula::is_exact() const {
  const Program& program = *bound.program;
  const auto is_as_the_result = [&](const Buffer& buffer) {
    return buffer.dtype == program.buffers[0].dtype && buffer.values.empty();
  };
  return program.only_moves() && std::ranges::all_of(program.buffers, is_as_the_result);
}

std::vector<Matrix> Formula::run(const Call& call, const Arithmetic& arithmetic) const {
  const Program& program = *bound.program;
  std::vector<Matrix> planes(arithmetic.planes());
  for (Matrix& plane : planes) plane = Matrix(call.rows, program.width_of(0));
  const auto from_row = [&](size_t row) {
    std::vector<std::span<double>> rest;
    rest.reserve(planes.size());
    for (Matrix& plane : planes)
      rest.push_back(std::span(plane.values).subspan((row - call.rows.begin) * plane.cols));
    return rest;
  };
  if (program.length > 1 && call.rows.size() > 0) {
    if (call.rows.end > program.length)
      throw Error("the formula has {} rows, and the trace more", program.length);
    run_tiles(*this, call.rows, {}, arithmetic, call.compute, from_row(call.rows.begin));
    return planes;
  }
  for (size_t row = call.rows.begin; row < call.rows.end; ++row) {
    const auto fill = [&](size_t input, size_t first, std::span<double> values) {
      std::ranges::copy(call.input(input)[row].subspan(first, values.size()), values.begin());
    };
    run_tiles(*this, {0, program.tile_axis.value().count}, fill, arithmetic, call.compute,
              from_row(row));
  }
  return planes;
}

}  // namespace lockstep::reference
