#include "harness/trace/dump_shape.hpp"

#include <functional>
#include <numeric>

#include "base/error.hpp"

namespace lockstep {
namespace {

using reference::RowShape;

// For a raw file or any other array of one axis.
DumpedShape interpret_flat(Site site, size_t size, size_t rows, std::optional<RowShape> known) {
  if (!known && rows == 1) return {1, {0, size}};
  if (!known) throw Error("it has no shape of its own; give --model");
  for (const size_t count : {rows, size_t{1}}) {
    const size_t cols = size / count;
    if (size % count != 0) continue;
    const bool padded =
        site.name == sites::logits && cols > known->width && cols < 2 * known->width;
    if (site.layout() == SiteLayout::Keys || cols == known->cols() || padded)
      return {count, {0, cols}};
  }
  throw Error("its {} values are neither {} rows of {} nor one", size, rows, known->cols());
}

DumpedShape interpret_axes(Site site, std::vector<size_t> shape, size_t rows,
                           std::optional<RowShape> known) {
  const size_t size = std::accumulate(shape.begin(), shape.end(), size_t{1}, std::multiplies());
  if (size == 0) throw Error("it is empty");
  if (shape.size() == 1) return interpret_flat(site, size, rows, known);
  if (known && site.layout() != SiteLayout::Keys && size == known->cols()) return {1, *known};

  const std::string written = fmt::format("[{}]", fmt::join(shape, ", "));
  const bool has_batch_axis =
      shape[0] == 1 && shape.size() > 2 && (shape.size() > 3 || shape[1] == rows || shape[1] == 1);
  if (has_batch_axis) shape.erase(shape.begin());
  if (shape.size() > 3 || (shape[0] != rows && shape[0] != 1)) {
    if (!known && rows == 1) return {1, {0, size}};  // a module's call, of any shape
    const bool heads_first = shape.size() == 3 && shape[1] == rows;
    throw Error("its shape {} does not start with the step's {} rows{}", written, rows,
                heads_first ? "; put rows before heads" : "");
  }
  return {shape[0], shape.size() == 3 ? RowShape{shape[1], shape[2]} : RowShape{0, shape[1]}};
}

}  // namespace

std::optional<DumpedShape> find_rows(std::vector<size_t> shape, size_t rows, size_t vocab,
                                     size_t lead_so_far) {
  const size_t size = std::accumulate(shape.begin(), shape.end(), size_t{1}, std::multiplies());
  if (size == 0) return std::nullopt;
  const bool is_flat = shape.size() == 1;
  if (size == vocab && (is_flat || shape.back() == vocab)) return DumpedShape{1, {0, size}};
  if (is_flat)
    return size % rows == 0 ? std::optional(DumpedShape{rows, {0, size / rows}}) : std::nullopt;
  std::erase(shape, 1);
  const bool has_heads_first = shape.size() > 1 && shape[0] == lead_so_far;
  const auto axis = std::find(shape.begin() + (has_heads_first ? 1 : 0), shape.end(), rows);
  if (rows > 1 && axis == shape.end()) return std::nullopt;
  const size_t lead =
      rows == 1 ? 1 : std::accumulate(shape.begin(), axis, size_t{1}, std::multiplies());
  if (rows > 1) shape.erase(axis);
  const size_t heads = shape.size() > 1 ? shape.front() : 0;
  return DumpedShape{rows, {heads, size / rows / std::max<size_t>(heads, 1)}, lead};
}

DumpedShape interpret_shape(Site site, std::vector<size_t> shape, size_t rows,
                            std::optional<RowShape> known) {
  DumpedShape found = interpret_axes(site, std::move(shape), rows, known);
  if (found.row.heads == 0 && known && known->heads > 0 && found.row.width % known->heads == 0) {
    found.row = {known->heads, found.row.width / known->heads};
  }
  if (site.layout() == SiteLayout::Keys && found.row.heads == 0)
    throw Error("it must be rows x heads x keys");
  return found;
}

}  // namespace lockstep
