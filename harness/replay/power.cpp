#include "harness/replay/power.hpp"

#include <fmt/format.h>

#include <set>

#include "reports/wording.hpp"

namespace lockstep {
namespace {

using reference::Graph;

// Whether `branch` is computed from `stream` by way of a matrix product.
bool branches_from(const Graph& graph, size_t branch, size_t stream) {
  enum Path : uint8_t { None, Direct, Multiplied };
  std::vector<Path> paths(branch - stream + 1, None);
  paths[0] = Direct;
  for (size_t index = stream + 1; index <= branch; ++index) {
    Path& own = paths[index - stream];
    for (const size_t input : graph[index].inputs) {
      if (input >= stream) own = std::max(own, paths[input - stream]);
    }
    if (own != None && reference::large_weights(graph[index].op) != nullptr) own = Multiplied;
  }
  return paths.back() == Multiplied;
}

// A site that passes has errors of its own, to which those of a fault add.
double least_error_seen(const ReplayPlan& plan, size_t index, const Matrix& slope,
                        const SiteErrors& errors, double mean_rms) {
  double largest = 0;
  double total_rms = 0;
  double rows = 0;
  for (const auto& [row, own] : errors) {
    if (row < slope.rows.begin || row >= slope.rows.end) continue;
    const std::vector<double> moved = in_units_of_noise(plan.graph[index], slope[row], own.noise);
    for (const double value : moved) largest = std::max(largest, std::abs(value));
    total_rms += std::sqrt(reference::dot(moved, moved) / static_cast<double>(moved.size()));
    ++rows;
  }
  const double room = std::sqrt(std::pow(limit_of_rms(plan, index), 2) - mean_rms * mean_rms);
  return std::min(limit_of_values(plan, index) / largest, room * rows / total_rms);
}

}  // namespace

std::vector<size_t> sublayer_outputs(const Graph& graph) {
  const auto width_of = [&](size_t index) { return graph[index].type.row().cols(); };
  std::set<size_t> outputs;
  for (size_t join = 0; join < graph.size(); ++join) {
    const auto is_alike = [&](size_t input) { return width_of(input) == width_of(join); };
    const std::vector<size_t>& inputs = graph[join].inputs;
    if (reference::kind_of(graph[join].op) != reference::OpKind::Other) continue;
    for (const size_t branch : inputs) {
      const auto is_its_stream = [&](size_t stream) {
        return stream < branch && is_alike(stream) && branches_from(graph, branch, stream);
      };
      if (graph[branch].site.layer != no_layer && is_alike(branch) &&
          std::ranges::any_of(inputs, is_its_stream))
        outputs.insert(branch);
    }
  }
  // A sublayer may have such sums inside it, of another width than the last one has.
  std::map<std::string_view, size_t> last_widths;  // by stream
  for (const size_t index : outputs) last_widths[graph[index].stream] = width_of(index);
  std::vector<size_t> found(outputs.begin(), outputs.end());
  std::erase_if(found,
                [&](size_t index) { return width_of(index) != last_widths[graph[index].stream]; });
  return found;
}

Responses sublayer_errors(const ReplayPlan& plan, const Recomputer& recomputer, RowRange nodes,
                          std::span<const size_t> sublayers) {
  constexpr size_t most_rows = 8;
  // A scan goes through all its rows again for each, so across layers only some are tried.
  constexpr size_t most_with_scans = 7;
  Responses::Windows windows;
  bool crosses_layers = false;
  bool has_scans = false;
  for (size_t index = nodes.begin; index < nodes.end; ++index) {
    const RowSet rows = plan.rows_to_judge(index);
    RowRange& window = windows[plan.graph[index].stream];
    if (!rows.empty()) window.end = std::max(window.end, rows.hull().end);
    window.begin = window.end - std::min(window.end, most_rows);
    crosses_layers |= !rows.empty() && plan.crosses_layers(index);
    has_scans |= reference::kind_of(plan.graph[index].op) == reference::OpKind::Sequence;
  }
  // A stream with no judged site may still reach those of another.
  for (auto& [stream, window] : windows) {
    if (window.size() == 0 && !stream.empty()) window = plan.trace->all_rows(stream).hull();
  }
  const size_t stride = crosses_layers && has_scans ? (sublayers.size() / most_with_scans) | 1 : 1;
  std::vector<Nudge> nudges;
  for (size_t i = 0; i < sublayers.size(); i += stride) nudges.push_back({.scaled = sublayers[i]});
  return {plan, recomputer, windows, nudges};
}

void measure_power(const ReplayPlan& plan, size_t index, bool is_a_sublayer,
                   const Responses& sublayers, const SiteErrors& errors, SiteJudgement& judgement) {
  if (judgement.finding) return;
  if (is_a_sublayer) judgement.sights.push_back({plan.graph[index].site, judgement.least_factor});
  const RowSet rows = judgement.rows.intersect(RowSet(sublayers.window_of(index)));
  if (rows.empty() || plan.graph[index].type.dtype == reference::Dtype::Integer) return;
  sublayers.for_each_slope(index, rows.hull(), [&](const Nudge& nudge, const Matrix& slope) {
    judgement.sights.push_back({plan.graph[nudge.scaled.value()].site,
                                least_error_seen(plan, index, slope, errors, judgement.mean_rms)});
  });
}

void enter_power(const std::vector<SiteJudgement>& sites, Ledger& ledger,
                 reports::Verdict& verdict) {
  if (!verdict.findings.empty()) return;
  // By sublayer: its least error, and the site that shows that.
  std::map<Site, std::pair<double, const SiteJudgement*>> best;
  for (const SiteJudgement& site : sites) {
    for (const auto& [sublayer, least_error] : site.sights) {
      auto& known = best.try_emplace(sublayer, least_error, &site).first->second;
      if (least_error < known.first) known = {least_error, &site};
    }
  }
  const auto moves = [](const auto& sublayer) { return std::isfinite(sublayer.second.first); };
  const auto has_values = [](const SiteJudgement& site) {
    return std::isfinite(site.least_factor);
  };
  const auto has_rows = [](const SiteJudgement& site) { return !site.rows.empty(); };
  if (std::ranges::any_of(sites, has_rows) &&
      (best.empty() ? std::ranges::none_of(sites, has_values) : std::ranges::none_of(best, moves)))
    return ledger.leave_gap(
        "the values that were judged are zero, which no wrong scale or weight would change");

  std::map<const SiteJudgement*, bool> sees_any;  // by the site that ends a span
  std::set<size_t> layers;
  for (const auto& [sublayer, sight] : best) {
    const auto& [least_error, site] = sight;
    if (std::isinf(least_error)) continue;  // it adds nothing, so there is nothing to drop
    sees_any[site] |= least_error <= 1;
    if (least_error > 1) {
      layers.insert(static_cast<size_t>(sublayer.layer));
    } else {
      verdict.sees = std::max(verdict.sees.value_or(0), least_error);
    }
  }
  for (const auto& [site, sees_one] : sees_any) {
    if (sees_one) continue;
    ledger.leave_gap(
        fmt::format("the noise at {} is so large that any attention or FFN could be missing; "
                    "record more sites",
                    site->site.path()));
  }
  if (layers.empty()) return;
  ledger.trust(fmt::format("an attention or FFN whose loss would not show, in layer{} {}",
                           layers.size() > 1 ? "s" : "",
                           reports::number_ranges({layers.begin(), layers.end()})));
}

}  // namespace lockstep
