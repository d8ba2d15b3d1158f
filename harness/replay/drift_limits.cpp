#include "harness/replay/drift_limits.hpp"

#include <cmath>
#include <numeric>

#include "base/named.hpp"
#include "base/progress.hpp"
#include "base/random.hpp"
#include "base/text.hpp"
#include "harness/products/library.hpp"
#include "harness/replay/op_replay.hpp"

namespace lockstep {
namespace {

constexpr size_t drift_runs = 4;
constexpr double drift_limit = 6;  // times the RMS drift of those runs

struct DriftClass {
  std::string_view name;
  Numerics numerics;
};

const std::vector<DriftClass>& drift_classes() {
  using enum Precision;
  static const std::vector<DriftClass> classes = {
      {"f32", {F32}},
      {"f16", {F16}},
      {"bf16", {Bf16}},
      {"q8", {Q8}},
      {"ggml", require_named(profiles(), "llama.cpp", "profile").numerics},
      {"kv_q8_0", {.cache = {WeightType::Q8_0}}},
      {"kv_q4_0", {.cache = {WeightType::Q4_0}}}};
  return classes;
}

// Small steps round most coarsely, and an engine may choose them.
Timeline one_by_one(const Timeline& timeline) {
  Timeline single;
  for (const RowInfo& row : timeline.rows()) single.append_step({&row.token, 1});
  return single;
}

// Runs the whole model a few times as one class of engine would, and measures each site's drift.
class Simulation {
 public:
  Simulation(const Trace& exact, const reference::Graph& graph, const Numerics& numerics,
             size_t threads)
      : exact_(exact),
        timeline_(reference::depends_on_steps(graph) ? exact.timeline : one_by_one(exact.timeline)),
        graph_(graph),
        numerics_(numerics),
        compute_{threads, &openblas_products},
        values_(graph_.size()) {}

  // Calls take(site, limits by row).
  template <typename Take>
  void run(const Take& take) {
    const std::vector<size_t> last_readers = reference::last_readers(graph_);
    const std::vector<bool> is_needed = needed_nodes();
    for (size_t index = 0; index < graph_.size(); ++index) {
      throw_if_interrupted();
      if (!is_needed[index]) continue;
      const Site site = graph_[index].site;
      errors_.assign(timeline_.size(), 0);
      lengths_ = errors_;
      for (const RowRange rows :
           exact_.all_rows().parts(graph_[index].type.row(timeline_.longest()).cols()))
        advance(index, rows, last_readers[index] != index);
      if (exact_.sites.contains(site)) take(site, limits());
      for (const size_t input : graph_[index].inputs) {
        if (last_readers[input] == index) values_[input] = {};
      }
    }
  }

 private:
  // Those that the trace holds, and all that they are computed from.
  std::vector<bool> needed_nodes() const {
    std::vector<bool> needed(graph_.size());
    for (size_t index = graph_.size(); index-- > 0;) {
      if (!needed[index] && !exact_.sites.contains(graph_[index].site)) continue;
      needed[index] = true;
      for (const size_t input : graph_[index].inputs) needed[input] = true;
    }
    return needed;
  }

  void advance(size_t index, RowRange rows, bool is_read_later) {
    const reference::Node& node = graph_[index];
    const Matrix exact = exact_.sites.contains(node.site) ? exact_.read(node.site, rows) : Matrix();
    auto [runs, noise] = run_op(node, rows);
    Matrix errors({0, drift_runs}, rows.size());
    compute_.for_each({0, drift_runs}, [&, &all = runs, &sizes = noise](size_t run) {
      Matrix& values = all[run];
      if (reference::kind_of(node.op) == reference::OpKind::Choice) vary_choice(node, run, values);
      Random random({index, run, rows.begin});
      for (size_t i = 0; i < values.values.size(); ++i)
        values.values[i] += std::max(0.0, sizes.values[i]) * random.uniform();
      for (size_t row = rows.begin; row < rows.end && !exact.values.empty(); ++row)
        errors[run][row - rows.begin] = std::transform_reduce(
            values[row].begin(), values[row].end(), exact[row].begin(), 0.0, std::plus(),
            [](double a, double b) { return (a - b) * (a - b); });
      if (is_read_later) values_[index][run].exact.append(values);
    });
    for (size_t row = rows.begin; row < rows.end && !exact.values.empty(); ++row) {
      for (size_t run = 0; run < drift_runs; ++run)
        errors_[row] += errors[run][row - rows.begin] / drift_runs;
      lengths_[row] = reference::dot(exact[row], exact[row]);
    }
  }

  // The values of each run, and the noise of the first.
  std::pair<std::vector<Matrix>, Matrix> run_op(const reference::Node& node, RowRange rows) const {
    const auto replay = [&](std::vector<const SpanValues*> inputs, bool with_noise) {
      OpReplay op{node, timeline_, std::move(inputs), numerics_, {}, compute_, {}, with_noise};
      op.rounds_every_run = true;
      return op.coarsest(rows);
    };
    if (reference::kind_of(node.op) == reference::OpKind::Product) {
      const auto& given = values_[node.inputs[0]];
      SpanValues together{given[0].exact.slice(rows), {}};
      for (size_t run = 1; run < drift_runs; ++run)
        together.noisy.push_back(given[run].exact.slice(rows));
      Replayed replayed = replay({&together}, true);
      replayed.values.noisy.insert(replayed.values.noisy.begin(), std::move(replayed.values.exact));
      return {std::move(replayed.values.noisy), std::move(replayed.noise)};
    }
    std::pair<std::vector<Matrix>, Matrix> result{std::vector<Matrix>(drift_runs), {}};
    // With more threads than runs, it is quicker to share out each run's rows.
    reference::Compute{compute_.threads <= drift_runs ? compute_.threads : 1}.for_each(
        {0, drift_runs}, [&](size_t run) {
          std::vector<const SpanValues*> inputs;
          inputs.reserve(node.inputs.size());
          for (const size_t input : node.inputs) inputs.push_back(&values_[input][run]);
          Replayed replayed = replay(inputs, run == 0);
          result.first[run] = std::move(replayed.values.exact);
          if (run == 0) result.second = std::move(replayed.noise);
        });
    return result;
  }

  // So few runs would seldom go the other way at a near tie by themselves.
  void vary_choice(const reference::Node& node, size_t run, Matrix& choice) const {
    const auto& runs = values_[node.inputs[0]];
    SpanValues scores{runs[run].exact.slice(choice.rows), {}};
    for (const SpanValues& other : runs) scores.noisy.push_back(other.exact.slice(choice.rows));
    const double roundoff = storage_roundoff(graph_[node.inputs[0]], numerics_);
    for (size_t row = choice.rows.begin; row < choice.rows.end; ++row)
      Ranking(scores, row, roundoff).vary(run, choice[row]);
  }

  // A few runs say little about one row, so the site's mean share is a floor for all of them.
  std::vector<double> limits() const {
    double share = 0;
    for (size_t row = 0; row < errors_.size(); ++row)
      share += lengths_[row] > 0
                   ? errors_[row] / lengths_[row] / static_cast<double>(errors_.size())
                   : 0;
    std::vector<double> limits(errors_.size());
    for (size_t row = 0; row < limits.size(); ++row) {
      const double limit = drift_limit * std::sqrt(std::max(errors_[row], share * lengths_[row]));
      // So that the last bits of a library's products do not reach the file.
      limits[row] = round_to(Precision::Bf16, static_cast<float>(limit));
    }
    return limits;
  }

  const Trace& exact_;
  Timeline timeline_;
  const reference::Graph& graph_;
  const Numerics& numerics_;
  reference::Compute compute_;
  std::vector<std::array<SpanValues, drift_runs>> values_;  // by node
  std::vector<double> errors_;                              // squared lengths, by row
  std::vector<double> lengths_;
};

std::string class_of_cache(WeightType type) {
  if (is_fp8(type)) type = WeightType::Q4_0;  // which is coarser
  return fmt::format("{}{}", info(type).block_values > 1 ? "kv_" : "", info(type).name);
}

}  // namespace

std::string drift_class_names() { return replace_all(list_names(drift_classes()), " ", ""); }

std::map<Site, Matrix> predict_drift(const Trace& exact, const reference::Graph& graph,
                                     size_t threads) {
  const std::vector<DriftClass>& classes = drift_classes();
  std::map<Site, Matrix> drift;
  Progress progress("measuring the drift of correct engines");
  for (size_t column = 0; column < classes.size(); ++column) {
    progress.update(static_cast<double>(column) / static_cast<double>(classes.size()));
    Simulation(exact, graph, classes[column].numerics, threads)
        .run([&](Site site, const std::vector<double>& limits) {
          Matrix& all =
              drift.try_emplace(site, RowRange{0, limits.size()}, classes.size()).first->second;
          for (size_t row = 0; row < limits.size(); ++row) all[row][column] = limits[row];
        });
  }
  return drift;
}

std::vector<double> drift_weights(const Trace& golden, const Numerics& numerics) {
  const std::vector<std::string_view> names = split(golden.info.drift_classes, ",");
  std::vector<double> weights(names.size());
  const auto allow = [&](std::string_view name, double weight = 1) {
    const auto column = std::ranges::find(names, name);
    if (column == names.end()) throw Error("golden '{}' has no limits for {}", golden.name, name);
    double& own = weights[static_cast<size_t>(column - names.begin())];
    own = std::max(own, weight);
  };
  if (numerics.has_schemes()) {
    throw Error(
        "golden '{}' has no limits for an engine that quantises by a scheme; judge it by replay",
        golden.name);
  }
  const Precision precision = numerics.precision == Precision::Tf32
                                  ? Precision::F16
                                  : std::max(numerics.precision, Precision::F32);
  constexpr double truncation = 8;  // what K/16 adds to the root of K, for the widest products
  allow("f32", numerics.truncating_accumulator ? truncation : 1);
  allow(info(precision).name, std::sqrt(std::max(1.0, static_cast<double>(numerics.split_k) / 2)));
  if (numerics.f16_activation_table) allow("f16");
  if (numerics.ggml_kernels) allow("ggml");
  allow(class_of_cache(numerics.cache.type));
  allow(class_of_cache(numerics.value_type()));
  if (const auto& mixed = numerics.cache.mixed) {
    allow(class_of_cache(mixed->keys));
    allow(class_of_cache(mixed->values));
  }
  return weights;
}

}  // namespace lockstep
