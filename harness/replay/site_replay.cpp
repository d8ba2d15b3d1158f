#include "harness/replay/site_replay.hpp"

#include <fmt/format.h>

#include "harness/findings/by_axis.hpp"
#include "harness/findings/groups.hpp"
#include "harness/products/library.hpp"
#include "harness/replay/choice_search.hpp"
#include "harness/replay/expert_blame.hpp"
#include "harness/replay/gains.hpp"
#include "harness/replay/rank_nodes.hpp"
#include "harness/replay/second_opinion.hpp"
#include "reports/breakdown.hpp"
#include "reports/wording.hpp"

namespace lockstep {
namespace {

// Such an op's rows share their weights or keys, and a library may have computed them.
bool multiplies_matrices(const reference::Node& node) {
  const reference::OpKind kind = reference::kind_of(node.op);
  return kind == reference::OpKind::Product || kind == reference::OpKind::Attention;
}

using RowValues = std::span<const double>;

// Several threads call `judge(row, expected, actual, noise)`. Then `add` gets each result in order.
template <typename Judge, typename Add>
void replay_rows(const ReplayPlan& plan, size_t index, const RowSet& rows,
                 const Recomputer& recomputer, const Judge& judge, const Add& add) {
  const reference::Node& node = plan.graph[index];
  const size_t cols = plan.shape_of(index).cols();
  // For other ops a thread takes a few rows at a time, which stay in its cache until judged.
  ChoiceSearch search(plan, index, recomputer);
  const bool is_a_scan = reference::kind_of(node.op) == reference::OpKind::Sequence;
  const bool is_whole = multiplies_matrices(node) || !search.is_empty() || is_a_scan ||
                        reference::formula_of(node.op) != nullptr;
  const size_t piece_size = is_whole ? RowSet::large_part : RowSet::small_part;
  // A scan passes through the rows between those that are wanted anyway.
  const RowRange hull = rows.hull();
  const RowSet replayed_rows =
      is_a_scan && plan.trusted_rows(index).contains(hull) ? RowSet(hull) : rows;
  // A product takes its noisy runs as more rows.
  const bool is_stacked =
      plan.has_computed_input(index) && reference::multiplies_by_weights(node.op);
  for (const RowRange part :
       replayed_rows.parts(cols * (is_stacked ? 1 + recomputer.noisy_runs : 1))) {
    std::vector<std::optional<std::invoke_result_t<Judge, size_t, RowValues, RowValues, RowValues>>>
        judged(part.size());
    const std::vector<RowRange> pieces = RowSet(part).parts(cols, piece_size);
    recomputer.compute.for_each({0, pieces.size()}, [&](size_t piece) {
      const Matrix actual = plan.read(index, pieces[piece]);
      Replayed replayed = recomputer.replay(index, actual);
      search.mend(replayed, actual);
      recomputer.compute.for_each(actual.rows, [&](size_t row) {
        if (!is_a_scan || rows.contains(row))
          judged[row - part.begin] =
              judge(row, replayed.values.exact[row], actual[row], replayed.noise[row]);
      });
    });
    for (const auto& row : judged) {
      if (row) add(*row);
    }
  }
}

// A share need not be whole heads, so the rows are replayed again, which only a wrong site pays
// for.
reports::Breakdown by_share(const ReplayPlan& plan, size_t index, const RowSet& rows,
                            const Recomputer& recomputer) {
  const std::vector<Shares::Share> shares = shares_of(plan, index);
  if (shares.size() < 2) return {};
  GroupTally groups;
  replay_rows(
      plan, index, rows, recomputer,
      [&](size_t, RowValues expected, RowValues actual, RowValues noise) {
        std::vector<double> ratios;
        for (const Shares::Share& share : shares) {
          const auto of = [&](RowValues row) {
            return row.subspan(share.columns.begin, share.columns.size());
          };
          ratios.push_back(
              compare_elements(of(expected), of(actual), of(noise), noise_limit).ratio);
        }
        return ratios;
      },
      [&](const std::vector<double>& ratios) {
        for (size_t i = 0; i < shares.size(); ++i)
          groups.add(static_cast<int64_t>(shares[i].rank), ratios[i]);
      });
  return groups.finish("rank");
}

SiteJudgement judge_rows(const ReplayPlan& plan, size_t index, const RowSet& rows,
                         const Recomputer& recomputer, const Timeline& run, SiteErrors& errors,
                         const ReplayedRows& mended = {}) {
  const reference::Node& node = plan.graph[index];
  const double limit = limit_of_values(plan, index);
  Tally tally(node.site, plan.shape_of(index), run, limit);
  std::vector<double> lane_ratios;
  const bool has_named_axes =
      node.type.whole && !node.type.whole->names.empty() && rows.size() == 1;
  replay_rows(
      plan, index, rows, recomputer,
      [&](size_t row, RowValues expected, RowValues actual, RowValues noise) {
        if (const auto again = mended.find(row); again != mended.end()) {
          expected = again->second.values.exact[row];
          noise = again->second.noise[row];
        }
        if (const auto kept = errors.find(row); kept != errors.end()) {
          kept->second = {std::vector<double>(actual.size()), {noise.begin(), noise.end()}};
          std::ranges::transform(actual, expected, kept->second.errors.begin(), std::minus());
        }
        Tally::JudgedRow judged =
            tally.judge_row(plan.timeline_of(index).original(row), expected, actual, noise, limit);
        if (has_named_axes && judged.cells.front().ratio > 1)
          lane_ratios =
              ratios_by_lane(expected, actual, noise, node.type.whole->sizes.back(), limit);
        return judged;
      },
      [&](const Tally::JudgedRow& row) { tally.add_row(row); });
  SiteJudgement judgement = tally.finish("replay");
  judgement.lane_ratios = std::move(lane_ratios);
  const bool is_choice = reference::kind_of(node.op) == reference::OpKind::Choice;
  if (is_choice) judgement.result.sensitivity.reset();  // an id has no relative error
  if (auto& finding = judgement.finding) {
    finding->is_choice = is_choice;
    std::vector<double> ratios(plan.timeline_of(index).size());
    for (size_t row = 0; row < ratios.size(); ++row)
      ratios[row] =
          rows.contains(row) ? tally.row_ratios()[plan.timeline_of(index).original(row)] : 0;
    if (const ReplayedRows again =
            mended.empty() ? second_opinion(plan, index, ratios) : ReplayedRows();
        !again.empty())
      return judge_rows(plan, index, rows, recomputer, run, errors, again);
    if (const RowSet doubtful = rows_in_doubt(plan, index, ratios);
        !doubtful.empty() && doubtful.size() < rows.size()) {
      judgement = judge_rows(plan, index, rows.without(doubtful), recomputer, run, errors, mended);
      judgement.rows_in_doubt = doubtful;
      return judgement;
    }
    const RowsByExpert chosen = rows_by_expert(plan, index, recomputer, rows);
    finding->experts = experts_to_blame(chosen, rows, ratios);
    if (const size_t id = reference::place_of(finding->actual, INT32_MAX);
        finding->is_choice && finding->actual >= 0 && id < INT32_MAX)
      finding->experts = {id};
    reports::add_breakdown(*judgement.result.detail, by_expert(chosen, ratios));
    reports::add_breakdown(*judgement.result.detail, by_share(plan, index, rows, recomputer));
  }
  judge_gains(plan, index, tally, judgement);
  return judgement;
}

// The row of a finding, and of a product only the outputs around its value.
bool fails_again(const ReplayPlan& plan, size_t index, const RowSet& rows,
                 const SiteJudgement& judgement, const Recomputer& recomputer) {
  constexpr size_t few_outputs = 64;
  size_t row = rows.runs().back().end - 1;
  while (plan.timeline_of(index).original(row) != judgement.finding_row) --row;
  Matrix actual = plan.read(index, {row, row + 1});
  Alteration alteration;
  ChoiceSearch search(plan, index, recomputer);
  if (reference::output_weights(plan.graph[index].op) != nullptr &&
      !plan.has_computed_input(index)) {
    const reports::Finding& finding = judgement.finding.value();
    const size_t first = finding.head * plan.shape_of(index).width + finding.column;
    const RowRange outputs{first - std::min(first, few_outputs / 2),
                           std::min(first + few_outputs / 2, actual.cols)};
    actual = actual.columns(outputs);
    alteration = [outputs](Trial& trial) { trial.outputs = outputs; };
  }
  Replayed replayed = recomputer.replay(index, actual, alteration);
  search.mend(replayed, actual);
  return compare_elements(replayed.values.exact[row], actual[row], replayed.noise[row],
                          limit_of_values(plan, index))
             .ratio > 1;
}

// A fused attention multiplies the values that a row may not see by 0, so a NaN in a later row of
// the step reaches earlier ones.
bool inherits_within_step(const ReplayPlan& plan, size_t index, const SiteJudgement& judgement,
                          const Recomputer& recomputer) {
  const reference::Node& node = plan.graph[index];
  if (!judgement.finding || !judgement.finding->pattern ||
      judgement.finding->pattern->values != "nan")
    return false;
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    const size_t input = node.inputs[i];
    if (!(reference::reads_other_rows(node.op, i) || plan.is_computed(input)) ||
        plan.graph[input].stream != node.stream ||
        plan.graph[input].type.has(reference::AxisMark::Key))
      continue;
    const Matrix step =
        recomputer.values_of(input, plan.timeline_of(index).step_of(judgement.finding_row));
    if (std::ranges::any_of(step.values, [](double value) { return !std::isfinite(value); }))
      return true;
  }
  return false;
}

SiteJudgement wrong_count_of_experts(const ReplayPlan& plan, size_t index, size_t count,
                                     const Timeline& run) {
  const reference::Node& node = plan.graph[index];
  const size_t due = plan.shape_of(index).cols();
  Tally tally(node.site, {0, 1}, run);
  for (size_t row = 0; row < run.size(); ++row) {
    tally.add_row(tally.judge_row(row, std::array{static_cast<double>(due)},
                                  std::array{static_cast<double>(count)}, std::array{0.0}));
  }
  SiteJudgement judgement = tally.finish("replay");
  reports::Finding& finding = judgement.finding.value();
  finding.pattern.reset();
  if (!node.module.empty()) finding.module = node.module;
  judgement.remark = fmt::format("the engine chooses {} for each token, where the model chooses {}",
                                 reports::counted(count, "expert"), due);
  return judgement;
}

}  // namespace

SiteJudgement judge_node(const ReplayPlan& plan, size_t index, const RowSet& rows,
                         const Recomputer& recomputer, const Probes& probes, const Timeline& run) {
  const reference::Node& node = plan.graph[index];
  if (const auto count = plan.miscount(index))
    return wrong_count_of_experts(plan, index, *count, run);
  if (rows.empty()) return not_recorded(node.site);
  if (const std::string_view op = plan.unknown_op_behind(index); !op.empty())
    return {.site = node.site,
            .result = {place_of(node.site), reports::SiteStatus::Unjudged},
            .finding = {},
            .unknown_op = std::string(op)};

  SiteErrors errors;
  for (const RowRange window :
       {probes.faults.window_of(index), probes.sublayers.window_of(index)}) {
    for (size_t row = window.begin; row < window.end && plan.has_computed_input(index); ++row) {
      if (rows.contains(row)) errors.try_emplace(row);
    }
  }
  SiteJudgement judgement = judge_rows(plan, index, rows, recomputer, run, errors);
  // The scalar code has the last word on a divergence that a library found.
  if (judgement.finding && multiplies_matrices(node) && uses_library(recomputer.compute)) {
    Recomputer scalar = recomputer;
    scalar.compute.products = &reference::scalar_products;
    if (!fails_again(plan, index, rows, judgement, scalar))
      judgement = judge_rows(plan, index, rows, scalar, run, errors);
  }
  judge_pooled(plan, index, probes.faults, errors, judgement);
  measure_power(plan, index, std::ranges::binary_search(probes.sublayer_outputs, index),
                probes.sublayers, errors, judgement);
  if (inherits_within_step(plan, index, judgement, recomputer))
    judgement.result.status = reports::SiteStatus::Inherits;
  judgement.span_start = plan.span_start(index);
  for (auto* finding : {&judgement.finding, &judgement.largest_rms}) {
    if (!*finding) continue;
    (*finding)->noise = (*finding)->limit / limit_of_values(plan, index);
    if (!node.module.empty()) (*finding)->module = node.module;
    if (judgement.span_start) (*finding)->after = place_of(*judgement.span_start);
  }
  return judgement;
}

}  // namespace lockstep
