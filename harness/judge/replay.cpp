#include "harness/judge/replay.hpp"

#include <deque>

#include "engine/model/error.hpp"
#include "harness/judge/cached.hpp"
#include "harness/judge/gain.hpp"
#include "harness/judge/span.hpp"
#include "harness/support/progress.hpp"

namespace lockstep {
namespace {

using reference::Node;

class Replayer {
 public:
  Replayer(const AlignedTrace& trace, const Model& model, const ReplayOptions& options)
      : trace_(trace),
        timeline_(trace->timeline),
        options_(options),
        graph_(reference::build_graph(model)),
        computed_(graph_.size()),
        starts_(graph_.size()) {}

  ReplayResult run() {
    require_fit();
    const std::vector<bool> needed = plan_spans();
    const std::vector<size_t> last_readers = reference::last_readers(graph_);
    Progress progress("replaying");
    for (size_t index = 0; index < graph_.size(); ++index) {
      progress.update(static_cast<double>(index) / static_cast<double>(graph_.size()));
      if (options_.filter.judges(graph_[index].site)) result_.sites.push_back(judge(index));
      if (needed[index]) compute_missing(index);
      for (const size_t input : graph_[index].inputs) {
        if (last_readers[input] == index) computed_[input] = {};
      }
    }
    return std::move(result_);
  }

 private:
  RowShape shape_of(size_t index) const { return graph_[index].shape_for(timeline_.longest()); }

  RowSet rows_to_judge(size_t index) const {
    const Site site = graph_[index].site;
    return options_.filter.judges(site) ? trace_->rows_of(site).intersect(options_.rows) : RowSet();
  }

  RowSet trusted_rows(size_t index) const {
    const Site site = graph_[index].site;
    return options_.filter.trusts(site) ? trace_->rows_of(site) : RowSet();
  }

  void require_fit() const {
    for (const auto& [site, stored] : trace_->sites) {
      const auto node = std::ranges::find(graph_, site, &Node::site);
      if (node == graph_.end()) {
        throw Error("trace '{}' holds '{}', which this model does not have", trace_->name,
                    site.path());
      }
      trace_.require_shape(site, node->shape_for(timeline_.longest()));
    }
  }

  // The sites that must be computed because a later one reads rows that the trace lacks.
  std::vector<bool> plan_spans() const {
    std::vector<bool> needed(graph_.size());
    for (size_t index = graph_.size(); index-- > 0;) {
      const Node& node = graph_[index];
      const RowSet rows = needed[index] ? trace_->all_rows() : rows_to_judge(index);
      for (size_t i = 0; i < node.inputs.size() && !rows.empty(); ++i) {
        const RowSet read =
            reference::reads_history(node.op, i) ? RowSet({0, rows.runs().back().end}) : rows;
        if (!trusted_rows(node.inputs[i]).contains(read)) needed[node.inputs[i]] = true;
      }
    }
    return needed;
  }

  bool is_computed(size_t index) const { return !computed_[index].noisy.empty(); }

  // The latest recorded site that a computed input goes back to.
  std::optional<Site> span_start(size_t index) const {
    std::optional<Site> start;
    for (const size_t input : graph_[index].inputs) {
      if (is_computed(input)) start = std::max(start, std::optional(starts_[input]));
    }
    return start;
  }

  Replayed replay_rows(size_t index, RowRange rows, const reference::Compute& compute) const {
    const Node& node = graph_[index];
    std::deque<SpanValues> recorded;
    std::vector<const SpanValues*> inputs;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const size_t input = node.inputs[i];
      if (!is_computed(input)) {
        const RowRange read = reference::reads_history(node.op, i) ? RowRange{0, rows.end} : rows;
        recorded.push_back({trace_.read(graph_[input].site, shape_of(input), read), {}});
      }
      inputs.push_back(is_computed(input) ? &computed_[input] : &recorded.back());
    }
    const reference::Call call{timeline_, rows, {}, compute};
    if (!reference::reads_history(node.op, 1) || options_.numerics.cache.is_exact()) {
      return replay_op(node.op, call, inputs, options_.numerics);
    }
    const KeyLayout keys{shape_of(node.inputs[1]).width, trace_.stored_order(),
                         trace_.wanted_order()};
    return replay_through_cache(node, call, inputs, options_.numerics, keys);
  }

  void compute_missing(size_t index) {
    SpanValues& values = computed_[index];
    values = continue_span(replay_rows(index, {0, timeline_.size()}, options_.compute), index);
    for (const RowRange rows : trusted_rows(index).parts(values.exact.cols)) {
      const Matrix recorded = trace_.read(graph_[index].site, shape_of(index), rows);
      std::ranges::copy(recorded.values, values.exact[rows.begin].begin());
      for (Matrix& run : values.noisy) std::ranges::copy(recorded.values, run[rows.begin].begin());
    }
    for (const size_t input : graph_[index].inputs) {
      starts_[index] =
          std::max(starts_[index], is_computed(input) ? starts_[input] : graph_[input].site);
    }
  }

  SiteJudgement judge(size_t index) {
    const Site site = graph_[index].site;
    const RowSet rows = rows_to_judge(index);
    if (rows.empty()) return not_recorded(site);

    std::vector<GainFit> gains(std::max<size_t>(shape_of(index).heads, 1));
    SiteJudgement judgement = judge_rows(index, rows, options_.compute, gains);
    if (judgement.finding) confirm(index, rows, judgement);
    const std::optional<Site> start = span_start(index);
    result_.spans += start ? 1 : 0;
    if (judgement.finding) {
      judgement.finding->noise = judgement.finding->limit / noise_limit;
      if (start) judgement.finding->after = place_of(*start);
    } else if (!start) {
      warn_of_gain(index, gains);
    }
    return judgement;
  }

  // The scalar code has the last word on a divergence that library products found.
  void confirm(size_t index, const RowSet& rows, SiteJudgement& judgement) const {
    const reference::Compute scalar{options_.compute.threads, &reference::scalar_products};
    if (options_.compute.products == scalar.products) return;
    if (!std::holds_alternative<reference::Linear>(graph_[index].op)) return;
    std::vector<GainFit> unused(std::max<size_t>(shape_of(index).heads, 1));
    const RowSet failing({judgement.finding_row, judgement.finding_row + 1});
    if (!judge_rows(index, failing, scalar, unused).finding)
      judgement = judge_rows(index, rows, scalar, unused);
  }

  SiteJudgement judge_rows(size_t index, const RowSet& rows, const reference::Compute& compute,
                           std::vector<GainFit>& gains) const {
    const Site site = graph_[index].site;
    const RowShape shape = shape_of(index);
    Tally tally(site, shape, timeline_);
    std::vector<Cell> cells(gains.size());
    std::vector<double> limits(shape.width);
    for (const RowRange part : rows.parts(shape.cols())) {
      Replayed replayed = replay_rows(index, part, compute);
      add_span_noise(replayed, shape.width);
      const Matrix actual = trace_.read(site, shape, part);
      for (size_t row = part.begin; row < part.end; ++row) {
        for (size_t head = 0; head < cells.size(); ++head) {
          const auto of = [&](const Matrix& matrix) {
            return matrix[row].subspan(head * shape.width, shape.width);
          };
          std::ranges::transform(of(replayed.noise), limits.begin(), [](double noise) {
            return noise == not_judged ? not_judged : noise_limit * noise;
          });
          cells[head] = compare_elements(of(replayed.values.exact), of(actual), limits);
          if (site.layout() != SiteLayout::Keys)
            gains[head].add(of(replayed.values.exact), of(actual), of(replayed.noise));
        }
        tally.add_row(row, cells);
      }
    }
    return tally.finish("replay");
  }

  // Only a warning: an engine that truncates where it should round shows a gain too.
  void warn_of_gain(size_t index, const std::vector<GainFit>& gains) {
    const Node& node = graph_[index];
    const double correlated =
        node.site.kind == SiteKind::AttnContext ? static_cast<double>(node.shape.width) : 1;
    const double roundoff =
        std::max(storage_roundoff(options_.numerics), info(options_.numerics.precision).roundoff);
    const auto head = std::ranges::find_if(
        gains, [&](const GainFit& fit) { return fit.is_significant(roundoff, correlated); });
    if (head == gains.end()) return;
    result_.warnings.push_back(
        fmt::format("{}{} is within the noise but {:.2g}% too {} on average", node.site.path(),
                    node.shape.heads > 0 ? fmt::format(", head {},", head - gains.begin()) : "",
                    100 * std::abs(head->excess()), head->excess() > 0 ? "large" : "small"));
  }

  const AlignedTrace& trace_;
  const Timeline& timeline_;
  const ReplayOptions& options_;
  reference::Graph graph_;
  std::vector<SpanValues> computed_;  // by node: all rows, until its last reader has run
  std::vector<Site> starts_;          // by computed node
  ReplayResult result_;
};

}  // namespace

ReplayResult replay(const AlignedTrace& trace, const Model& model, const ReplayOptions& options) {
  return Replayer(trace, model, options).run();
}

}  // namespace lockstep
