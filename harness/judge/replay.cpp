#include "harness/judge/replay.hpp"

#include "engine/model/error.hpp"
#include "harness/diagnosis/diagnoser.hpp"
#include "harness/support/progress.hpp"

namespace lockstep {
namespace {

constexpr double least_gain = 1e-4;  // that is worth a warning

class Replayer {
 public:
  explicit Replayer(const ReplayPlan& plan)
      : plan_(plan), recomputer_(plan, true), diagnoser_(plan) {}

  ReplayResult run() {
    const reference::Graph& graph = plan_.graph;
    const std::vector<size_t> last_readers = reference::last_readers(graph);
    Progress progress("replaying");
    for (size_t index = 0; index < graph.size(); ++index) {
      progress.update(static_cast<double>(index) / static_cast<double>(graph.size()));
      if (plan_.options.filter.judges(graph[index].site)) result_.sites.push_back(judge(index));
      if (plan_.is_computed(index)) recomputer_.hold(index, {0, plan_.timeline.size()});
      for (const size_t input : graph[index].inputs) {
        if (last_readers[input] == index) recomputer_.release(input);
      }
    }
    warn_of_truncation();
    diagnoser_.share_causes(result_.sites);
    return std::move(result_);
  }

 private:
  SiteJudgement judge(size_t index) {
    const RowSet rows = plan_.rows_to_judge(index);
    if (rows.empty()) return not_recorded(plan_.graph[index].site);

    SiteJudgement judgement = judge_rows(index, rows, recomputer_);
    if (judgement.finding) confirm(index, rows, judgement);
    if (plan_.options.names_causes) diagnoser_.examine(index, judgement);
    const std::optional<Site> start = plan_.span_start(index);
    result_.spans += start ? 1 : 0;
    if (judgement.finding) {
      judgement.finding->noise = judgement.finding->limit / noise_limit;
      if (start) judgement.finding->after = place_of(*start);
    } else if (!start) {
      warn_of_gain(index, judgement.gains);
    }
    return judgement;
  }

  // The scalar code has the last word on a divergence that library products found.
  void confirm(size_t index, const RowSet& rows, SiteJudgement& judgement) const {
    const reference::Op& op = plan_.graph[index].op;
    const bool multiplies = std::holds_alternative<reference::Linear>(op) ||
                            std::holds_alternative<reference::Attention>(op);
    if (!multiplies || recomputer_.compute.products == &reference::scalar_products) return;
    Recomputer scalar = recomputer_;
    scalar.compute.products = &reference::scalar_products;
    const RowSet failing({judgement.finding_row, judgement.finding_row + 1});
    if (!judge_rows(index, failing, scalar).finding) judgement = judge_rows(index, rows, scalar);
  }

  SiteJudgement judge_rows(size_t index, const RowSet& rows, const Recomputer& recomputer) const {
    const reference::Node& node = plan_.graph[index];
    const RowShape shape = plan_.shape_of(index);
    // Where rows share no weights or keys, a thread takes a few of them from the file to the cells.
    const bool shares_inputs =
        std::holds_alternative<reference::Linear>(node.op) || reference::reads_history(node.op, 1);
    Tally tally(node.site, shape, plan_.timeline);
    for (const RowRange part : rows.parts(shape.cols())) {
      std::vector<Tally::JudgedRow> judged(part.size());
      const std::vector<RowRange> pieces =
          RowSet(part).parts(shape.cols(), shares_inputs ? RowSet::large_part : RowSet::small_part);
      recomputer.compute.for_each({0, pieces.size()}, [&](size_t piece) {
        const Matrix actual = plan_.read(index, pieces[piece]);
        const Replayed replayed = recomputer.replay(index, actual);
        recomputer.compute.for_each(actual.rows, [&](size_t row) {
          judged[row - part.begin] = tally.judge_row(row, replayed.values.exact[row], actual[row],
                                                     replayed.noise[row], noise_limit);
        });
      });
      for (const Tally::JudgedRow& row : judged) tally.add_row(row);
    }
    return tally.finish("replay");
  }

  // Cutting bits off makes a value 0.7 roundoffs too small on average. A rounded constant could do
  // the same to one site, but products have none, so it is sought in all of them together.
  void warn_of_truncation() {
    const Numerics& numerics = plan_.options.numerics;
    const double least_bias = storage_roundoff(numerics) / 3;
    if (least_bias < least_gain || products_.excess() > 0 ||
        !products_.is_significant(least_bias, 1))
      return;
    result_.warnings.insert(
        result_.warnings.begin(),
        fmt::format("products are within the noise but {:.2g}% too small on average, as if they "
                    "were truncated to {} instead of rounded",
                    -100 * products_.excess(), info(numerics.precision).name));
  }

  // Only a warning: a correct engine may round a constant badly.
  void warn_of_gain(size_t index, const std::vector<GainFit>& gains) {
    const reference::Node& node = plan_.graph[index];
    if (std::holds_alternative<reference::Linear>(node.op)) {
      for (const GainFit& head : gains) products_.add(head);
    }
    const Numerics& numerics = plan_.options.numerics;
    const double correlated =
        node.site.kind == SiteKind::AttnContext ? static_cast<double>(node.shape.width) : 1;
    const double roundoff =
        std::max({storage_roundoff(numerics), info(numerics.precision).roundoff, least_gain});
    const auto head = std::ranges::find_if(
        gains, [&](const GainFit& fit) { return fit.is_significant(roundoff, correlated); });
    if (head == gains.end()) return;
    result_.warnings.push_back(
        fmt::format("{}{} is within the noise but {:.2g}% too {} on average", node.site.path(),
                    node.shape.heads > 0 ? fmt::format(", head {},", head - gains.begin()) : "",
                    100 * std::abs(head->excess()), head->excess() > 0 ? "large" : "small"));
  }

  const ReplayPlan& plan_;
  Recomputer recomputer_;
  Diagnoser diagnoser_;
  ReplayResult result_;
  GainFit products_;
};

}  // namespace

ReplayResult replay(const ReplayPlan& plan) { return Replayer(plan).run(); }

}  // namespace lockstep
