#include "harness/trace/aligned.hpp"

#include "base/error.hpp"

namespace lockstep {
namespace {

std::string describe(RowShape shape) {
  return shape.heads == 0 ? std::to_string(shape.width)
                          : fmt::format("{} x {}", shape.heads, shape.width);
}

}  // namespace

void AlignedTrace::require_shape(Site site, RowShape shape) const {
  const RowShape stored = trace_.sites.at(site).shape;
  const size_t heads = std::max<size_t>(shape.heads, 1);
  // An engine may split a module's result into heads in any way.
  const bool same_heads = !site.name.is_built_in() || stored.heads == shape.heads ||
                          (stored.heads == 0 && stored.width % heads == 0);
  const bool may_be_padded = site.name == sites::logits || site.layout() == SiteLayout::Keys;
  if (!same_heads || stored.cols() < shape.cols() ||
      (stored.cols() > shape.cols() && !may_be_padded)) {
    throw Error("trace '{}': '{}' has rows of {} where {} is needed", trace_.name, site.path(),
                describe(stored), describe(shape));
  }
}

Matrix AlignedTrace::read(Site site, RowShape shape, RowRange rows) const {
  Matrix stored = trace_.read(site, rows);
  const bool reorders = site.layout() == SiteLayout::RotaryHeads && stored_ != wanted_;
  if (!reorders && stored.cols == shape.cols()) return stored;
  if (reorders && (shape.heads == 0 || shape.width % 2 != 0)) {
    throw Error("trace '{}': the Q/K order of '{}' cannot be changed without its heads",
                trace_.name, site.path());
  }

  Matrix aligned(rows, shape.cols());
  const size_t heads = aligned.values.size() / shape.width;
  const size_t stored_width = stored.values.size() / heads;
  for (size_t head = 0; head < heads; ++head) {
    for (size_t i = 0; i < shape.width; ++i) {
      const size_t moved = reorders ? interleaved_index(i, shape.width) : i;
      const bool to_halves = wanted_ == QkOrder::Halves;
      aligned.values[head * shape.width + (to_halves ? i : moved)] =
          stored.values[head * stored_width + (to_halves ? moved : i)];
    }
  }
  return aligned;
}

}  // namespace lockstep
