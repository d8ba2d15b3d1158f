#include "harness/replies/runs.hpp"

#include "base/dense_math.hpp"
#include "base/error.hpp"
#include "base/progress.hpp"
#include "harness/replay/op_replay.hpp"

namespace lockstep::replies {
namespace {

using reference::Graph;

constexpr size_t values_at_once = size_t{1} << 24;

LOCKSTEP_FOR_EACH_CPU double log_sum_exp(const double* logits, size_t count, double factor) {
  const double highest = highest_of(logits, count);
  double total = 0;
#pragma omp simd reduction(+ : total)
  for (size_t i = 0; i < count; ++i) total += dense_exp((logits[i] - highest) * factor);
  return highest * factor + std::log(total);
}

// The order in which nodes are computed and dropped. The head, from the last product on, is wide,
// so it is computed only for the rows that are observed, and a few at a time.
class Schedule {
 public:
  // A hypothesis may read any earlier value of its layer, which `keeps_layer` allows.
  Schedule(const Graph& graph, bool keeps_layer)
      : graph_(graph), is_needed_(graph.size()), dropped_after_(graph.size()) {
    while (head_ > 0 && reference::kind_of(graph[head_].op) != reference::OpKind::Product) --head_;
    const std::vector<size_t> last_readers = reference::last_readers(graph);
    is_needed_.back() = true;
    size_t end_of_layer = 0;
    size_t width = 0;
    for (size_t index = graph.size(); index-- > 0;) {
      if (index + 1 == graph.size() || graph[index].site.layer != graph[index + 1].site.layer) {
        end_of_layer = index;
        width = 0;
      }
      if (!is_needed_[index]) continue;
      for (const size_t input : graph[index].inputs) is_needed_[input] = true;
      dropped_after_[std::max(last_readers[index], keeps_layer ? end_of_layer : 0)].push_back(
          index);
      if (index < head_)
        widest_layer = std::max(widest_layer, width += graph[index].type.row().cols());
    }
  }

  template <typename Runs>
  void run(Runs& runs, const Batch& batch, const reference::Compute& compute,
           const TakeRow& take) const {
    for (size_t index = 0; index < head_; ++index) {
      throw_if_interrupted();
      if (is_needed_[index]) runs.compute(index, {0, batch.timeline.size()});
      for (const size_t node : dropped_after_[index]) runs.drop(node);
    }
    const std::vector<Observation>& all = batch.observations;
    const size_t most = values_at_once / (runs.size() * graph_.back().type.row().cols());
    for (RowRange some; some.end < all.size();) {
      throw_if_interrupted();
      some = {some.end, some.end + 1};
      while (some.end < all.size() && some.size() < most &&
             all[some.end].row == all[some.end - 1].row + 1)
        ++some.end;
      for (size_t index = head_; index < graph_.size(); ++index)
        runs.compute(index, {all[some.begin].row, all[some.end - 1].row + 1});
      compute.for_each(some, [&](size_t place) {
        for (size_t run = 0; run < runs.size(); ++run) {
          const auto logits = runs.result(run)[all[place].row];
          const Hypothesis& own = runs.hypothesis(run);
          const bool sets_temperature = own.ops.empty() && !std::isnan(own.value);
          const double temperature =
              sets_temperature ? own.value : batch.replies[all[place].reply].temperature;
          take(run, place,
               {logits, temperature, log_sum_exp(logits.data(), logits.size(), 1 / temperature)});
        }
      });
    }
  }

  size_t widest_layer = 1;  // the values that one row of one run holds at once

 private:
  const Graph& graph_;
  size_t head_ = graph_.size() - 1;
  std::vector<bool> is_needed_;
  std::vector<std::vector<size_t>> dropped_after_;
};

// held(node, noisy run) gives a node's values, or null if they are not at hand.
Alteration alteration_at(size_t index, const Hypothesis& hypothesis,
                         std::function<const Matrix*(size_t, std::optional<size_t>)> held) {
  if (!hypothesis.ops.contains(index)) return {};
  return [&hypothesis, index, held = std::move(held)](Trial& trial) {
    trial.value = hypothesis.value;
    trial.read = [held, run = trial.run](size_t node, RowRange rows) {
      const Matrix* values = held(node, run);
      if (values == nullptr || values->values.empty()) throw Unsupported("a value is not at hand");
      return values->slice(rows);
    };
    hypothesis.ops.at(index)(trial);
  };
}

// A change that needs a later value is also made at the later op, so here it can be left out.
template <typename Evaluate>
auto with_or_without(const Alteration& alteration, const Evaluate& evaluate) {
  try {
    return evaluate(alteration);
  } catch (const Unsupported&) {
    return evaluate(Alteration());
  }
}

class ExactRuns {
 public:
  ExactRuns(const Standard& standard, const Timeline& timeline, std::span<const Hypothesis> all)
      : standard_(standard), timeline_(timeline), all_(all), values_(standard.graph.size()) {}

  size_t size() const { return all_.size(); }
  const Hypothesis& hypothesis(size_t run) const { return all_[run]; }
  const Matrix& result(size_t run) const { return *values_.back()[run]; }
  void drop(size_t node) { values_[node].clear(); }

  void compute(size_t index, RowRange rows) {
    const reference::Node& node = standard_.graph[index];
    // For each run, the first that gives the same values.
    std::vector<size_t> leaders(size());
    std::map<std::vector<const Matrix*>, size_t> by_inputs;
    std::vector<size_t> stacked;
    std::vector<size_t> alone;
    for (size_t run = 0; run < size(); ++run) {
      const bool is_changed = all_[run].ops.contains(index);
      leaders[run] =
          is_changed ? run : by_inputs.try_emplace(inputs_of(node, run), run).first->second;
      if (leaders[run] != run) continue;
      (!is_changed && reference::multiplies_by_weights(node.op) ? stacked : alone).push_back(run);
    }
    values_[index].clear();
    std::vector<Shared> results(size());
    if (!stacked.empty()) multiply(node, rows, stacked, results);
    const bool shares_out_runs = alone.size() >= 2 * standard_.compute.threads;
    reference::Compute{shares_out_runs ? standard_.compute.threads : 1}.for_each(
        {0, alone.size()}, [&](size_t i) {
          results[alone[i]] = std::make_shared<Matrix>(evaluate(index, rows, alone[i]));
        });
    for (const size_t leader : leaders) values_[index].push_back(results[leader]);
  }

 private:
  using Shared = std::shared_ptr<const Matrix>;

  std::vector<const Matrix*> inputs_of(const reference::Node& node, size_t run) const {
    std::vector<const Matrix*> inputs;
    inputs.reserve(node.inputs.size());
    for (const size_t input : node.inputs) inputs.push_back(values_[input][run].get());
    return inputs;
  }

  Matrix evaluate(size_t index, RowRange rows, size_t run) const {
    const auto held = [this, run](size_t node, std::optional<size_t>) {
      return values_[node].empty() ? nullptr : values_[node][run].get();
    };
    return with_or_without(alteration_at(index, all_[run], held), [&](const Alteration& change) {
      Trial trial(standard_.graph[index], timeline_, rows, standard_.numerics, standard_.compute);
      trial.inputs = inputs_of(trial.node, run);
      trial.ties.resize(trial.inputs.size());
      if (change) change(trial);
      return trial.evaluate();
    });
  }

  // The runs go in as more rows, so that the weights are decoded once.
  void multiply(const reference::Node& node, RowRange rows, std::span<const size_t> runs,
                std::vector<Shared>& results) const {
    reference::Call call{timeline_, {0, runs.size() * rows.size()}, {}, standard_.compute};
    std::deque<Matrix> stacks;
    for (const size_t input : node.inputs) {
      Matrix& stack = stacks.emplace_back();
      stack.rows = call.rows;
      stack.cols = values_[input][0]->cols;
      stack.values.reserve(call.rows.size() * stack.cols);
      for (const size_t run : runs) stack.stack(*values_[input][run], rows);
      call.inputs.push_back(&stack);
    }
    const Matrix all = reference::evaluate(node.op, call);
    standard_.compute.for_each({0, runs.size()}, [&](size_t i) {
      Matrix own = all.slice({i * rows.size(), (i + 1) * rows.size()});
      own.rows = rows;
      results[runs[i]] = std::make_shared<Matrix>(std::move(own));
    });
  }

  const Standard& standard_;
  const Timeline& timeline_;
  std::span<const Hypothesis> all_;
  std::vector<std::vector<Shared>> values_;  // by node and run
};

class NoisyRuns {
 public:
  NoisyRuns(const Standard& standard, const Timeline& timeline, const Hypothesis& supposed)
      : standard_(standard),
        timeline_(timeline),
        supposed_(supposed),
        values_(standard.graph.size()) {}

  static size_t size() { return 1 + usual_noisy_runs; }
  const Hypothesis& hypothesis(size_t /*run*/) const { return supposed_; }
  const Matrix& result(size_t run) const {
    return run == 0 ? values_.back().exact : values_.back().run(run - 1);
  }
  void drop(size_t node) { values_[node] = {}; }

  void compute(size_t index, RowRange rows) {
    const Graph& graph = standard_.graph;
    OpReplay op = OpReplay::of_node(graph, index, timeline_, standard_.numerics, graph.qk_order,
                                    standard_.compute);
    for (const size_t input : op.node.inputs) op.inputs.push_back(&values_[input]);
    const auto held = [this](size_t node, std::optional<size_t> run) {
      return run ? &values_[node].run(*run) : &values_[node].exact;
    };
    drop(index);
    values_[index] =
        with_or_without(alteration_at(index, supposed_, held), [&](const Alteration& change) {
          op.alteration = change;
          return op.unseen(rows, index);
        });
  }

 private:
  const Standard& standard_;
  const Timeline& timeline_;
  const Hypothesis& supposed_;
  std::vector<Ensemble> values_;
};

}  // namespace

void run_exactly(const Standard& standard, const Batch& batch,
                 std::span<const Hypothesis> hypotheses, const TakeRow& take) {
  const Schedule schedule(standard.graph, true);
  const size_t at_once =
      std::max<size_t>(1, 2 * values_at_once / (schedule.widest_layer * batch.timeline.size()));
  for (size_t first = 0; first < hypotheses.size(); first += at_once) {
    ExactRuns runs(standard, batch.timeline,
                   hypotheses.subspan(first, std::min(at_once, hypotheses.size() - first)));
    schedule.run(runs, batch, standard.compute,
                 [&](size_t run, size_t place, const auto& row) { take(first + run, place, row); });
  }
}

void run_with_noise(const Standard& standard, const Batch& batch, const Hypothesis& hypothesis,
                    const TakeRow& take) {
  NoisyRuns runs(standard, batch.timeline, hypothesis);
  Schedule(standard.graph, !hypothesis.ops.empty()).run(runs, batch, standard.compute, take);
}

}  // namespace lockstep::replies
