#include "harness/commands/shard.hpp"

#include <fmt/ranges.h>

#include "harness/support/checksum.hpp"

namespace lockstep {

RowRange nodes_of(const reports::Shard& shard, const reference::Graph& graph) {
  std::vector<size_t> starts{0};  // by layer, and then the end
  for (size_t index = 0; index < graph.size(); ++index) {
    while (graph[index].site.layer >= std::ssize(starts)) starts.push_back(index);
  }
  const size_t layers = starts.size();
  starts.push_back(graph.size());
  return {starts[layers * (shard.index - 1) / shard.count],
          starts[layers * shard.index / shard.count]};
}

std::string job_id(const Trace& trace, const JudgeOptions& options,
                   const reports::NumericsUsed& numerics) {
  const SiteFilter& filter = options.filter;
  std::string text = fmt::format(
      "{} {} {} {} {} {} {} {}", numerics.precision, numerics.kv, numerics.profile,
      options.numerics, options.qk_order ? name_of(*options.qk_order) : "", options.allow_partial,
      fmt::join(filter.named_layers(), ","), trace.info.weights_id);
  for (const SiteName name : filter.named_sites()) text += fmt::format(" {}", name.text());
  if (options.sample) text += fmt::format(" {} {}", options.sample->count, options.sample->seed);
  Checksum checksum;
  checksum.add(std::as_bytes(std::span(text)));
  checksum.add(std::as_bytes(std::span(trace.timeline.rows())));
  // Nearly any change to an engine reaches the end of the last layer. The logits are far larger.
  std::vector<Site> sites = trace.sites_in_order();
  if (sites.size() > 1 && sites.back().name == sites::logits) sites.pop_back();
  if (!sites.empty()) {
    const size_t end = trace.rows_of(sites.back()).runs().back().end;
    const Matrix last = trace.read(sites.back(), {end - 1, end});
    checksum.add(std::as_bytes(std::span(last.values)));
  }
  return checksum.hex();
}

}  // namespace lockstep
